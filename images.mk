# The two container images, and a chart that names them. docs/reference/images.md describes the variables.
CONTAINER_TOOL ?= docker
REGISTRY ?=
TAG ?= $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' charts/finetune-operator/Chart.yaml)
BASE ?=
EXTRAS ?= worker,deepspeed,megatron,linear-attention
ALLOW_CPU_TORCH ?= 0
INFINIBAND ?= 1
WHEELS ?=
PIP_CONFIG ?=
BUILD_FLAGS ?=
PYTHON ?= python3
HELM ?= helm
DIST ?= dist

IMAGE_PREFIX = $(if $(REGISTRY),$(REGISTRY)/)
OPERATOR_IMAGE = $(IMAGE_PREFIX)finetune-operator:$(TAG)
WORKER_IMAGE = $(IMAGE_PREFIX)finetune-worker:$(TAG)

comma := ,
BUILD_IMAGE = $(strip $(CONTAINER_TOOL) build \
	$(if $(BASE),--build-arg BASE=$(BASE)) \
	$(if $(WHEELS),--build-context wheels=$(abspath $(WHEELS)) --build-arg PIP_NO_INDEX=1) \
	$(if $(PIP_CONFIG),--secret id=pip$(comma)src=$(PIP_CONFIG)) \
	$(BUILD_FLAGS))

.PHONY: images operator-image worker-image push-images chart wheels test-images

images: operator-image worker-image

operator-image:
	$(BUILD_IMAGE) --file operator/Dockerfile --tag $(OPERATOR_IMAGE) .

worker-image:
	$(BUILD_IMAGE) --build-arg EXTRAS=$(EXTRAS) --build-arg ALLOW_CPU_TORCH=$(ALLOW_CPU_TORCH) \
		--build-arg INFINIBAND=$(INFINIBAND) --file worker_image/Dockerfile --tag $(WORKER_IMAGE) .

push-images:
	$(if $(REGISTRY),,$(error Name the registry, as in `make push-images REGISTRY=registry.example.com/ml`))
	$(CONTAINER_TOOL) push $(OPERATOR_IMAGE)
	$(CONTAINER_TOOL) push $(WORKER_IMAGE)

chart:
	rm -rf $(DIST)/chart && mkdir -p $(DIST) && cp -R charts/finetune-operator $(DIST)/chart
	sed 's|repository: finetune-|repository: $(IMAGE_PREFIX)finetune-|' charts/finetune-operator/values.yaml \
		> $(DIST)/chart/values.yaml
	$(HELM) package $(DIST)/chart --app-version $(TAG) --destination $(DIST)

wheels:
	$(if $(WHEELS),,$(error Name the folder to fill, as in `make wheels WHEELS=dist/wheels`))
	DS_BUILD_OPS=0 $(PYTHON) -m pip wheel --quiet --wheel-dir $(WHEELS) -c constraints.txt '.[$(EXTRAS)]' \
		hatchling torchvision
	@# The images build this one from the source.
	rm $(WHEELS)/finetune_operator-*.whl

test-images: install
	$(PYTEST) -m images tests/images $(ARGS)

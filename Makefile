PYTHON ?= $(shell command -v python3.11 || command -v python3)
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
# tests/support/scheduling.py says how many workers `auto` is, and which tests share one. JOBS=0 uses no workers.
JOBS ?= auto
IN_PARALLEL := --numprocesses=$(JOBS) --dist=loadgroup --no-loadscope-reorder
CRD := crds/finetunejob.yaml
CHART_CRD := charts/finetune-operator/files/finetunejob.yaml

.PHONY: install run test test-all test-fast test-simulated-cuda test-gpu test-vllm lint format generate soak
.PHONY: bench bench-memory bench-recovery bench-goodput bench-stall bench-scale bench-prepare bench-check bench-transfer
.PHONY: bench-agent-example bench-media-examples bench-index bench-gpu-model bench-activations

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[worker,deepspeed,megatron,dev]'
	@# On every core, where pip would use one. It fails only for files that are meant for a later Python.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 $(VENV)/lib/python*/site-packages || true
	touch $@

run: install
	$(BIN)/finetune run examples/quickstart.yaml
	$(BIN)/python examples/ask.py runs/quickstart/model "Who are you?"

test: install
	$(PYTEST) $(IN_PARALLEL) -m 'not matrix and not vllm' $(ARGS)

test-all: install
	$(PYTEST) $(IN_PARALLEL) -m 'not vllm' $(ARGS)

test-fast: install
	$(PYTEST) $(IN_PARALLEL) -m 'not slow and not matrix and not vllm' $(ARGS)

test-simulated-cuda: install
	$(PYTEST) $(IN_PARALLEL) -m simulated_cuda $(ARGS)

test-gpu: install
	@$(BIN)/python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch can use no GPU here, so no GPU test has run.")'
	$(PYTEST) -m gpu --cuda $(ARGS)

# VLLM is the `vllm` program of any installation. Without it, the one on the PATH is tested.
test-vllm: install
	FINETUNE_VLLM_COMMAND='$(or $(VLLM),$(FINETUNE_VLLM_COMMAND),vllm)' $(PYTEST) -m vllm $(ARGS)

bench-memory bench-recovery bench-goodput bench-stall bench-scale bench-prepare bench-check bench-transfer bench-index: bench-%: install
	$(BIN)/python -m benchmarks.$* $(ARGS)

bench-activations: install
	$(BIN)/python -m benchmarks.activations $(ARGS)

bench-agent-example: install
	$(BIN)/python -m benchmarks.agent_example $(ARGS)

bench-media-examples: install
	$(BIN)/python -m benchmarks.media_examples $(ARGS)

bench-gpu-model: install
	$(BIN)/python -m benchmarks.gpu_model $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

generate: install
	$(BIN)/python -m finetune_api.crd > $(CRD)
	cp $(CRD) $(CHART_CRD)
	$(BIN)/python -m finetune_api.field_reference > docs/reference/fields.md
	$(BIN)/python -m finetune_api.migration_tables docs/how-to/migrate-from-trl-axolotl-llama-factory.md

include images.mk

# Built from the repository's root by `make images`.
# docs/reference/images.md covers other bases, and docs/how-to/run-without-the-internet.md building offline.

# A Debian or Ubuntu image with Python 3.11 or later as `python3`, its venv module and its headers.
# It needs no CUDA: torch's default wheel brings CUDA 13.0, and the node brings NVIDIA's driver, 580 or later.
ARG BASE=python:3.11-slim

# Empty, unless `--build-context wheels=FOLDER` replaces it.
FROM scratch AS wheels
WORKDIR /

FROM ${BASE}
# Triton compiles a small C launcher at run time. A base that has the compiler needs no package mirror.
RUN command -v g++ \
    || (apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*)
# NCCL loads the verbs library and its providers when it starts, and without them silently falls back to TCP.
ARG INFINIBAND=1
RUN [ "$INFINIBAND" = 0 ] \
    || (ldconfig -p | grep -q libibverbs.so.1 && ldconfig -p | grep -q libmlx5.so.1) \
    || (apt-get update \
        && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers ibverbs-utils librdmacm1 \
        && rm -rf /var/lib/apt/lists/*) \
    || echo "Warning: the base lacks InfiniBand's libraries and apt cannot install them, so NCCL will use TCP." \
        "Add ibverbs-providers to the base." >&2
RUN groupadd --gid 10001 finetune && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home finetune

ARG PIP_NO_INDEX
WORKDIR /source
COPY constraints.txt ./
# Gigabytes, so in a layer that a change to the source neither rebuilds nor pushes again.
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=pip,target=/etc/pip.conf \
    python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --find-links /wheels -c constraints.txt torch
# pip prefers a version with +cpu to the same one without, so a folder or an index can bring it in unnoticed.
ARG ALLOW_CPU_TORCH=0
RUN [ "$ALLOW_CPU_TORCH" = 1 ] || /opt/venv/bin/python -W ignore -c 'import sys, torch; \
torch.version.cuda or torch.version.hip or sys.exit(f"torch {torch.__version__} is a build for the CPU only, so this " \
"image could use no GPU. Take it out of WHEELS or the index, or build with ALLOW_CPU_TORCH=1.")'
# Many processors of pictures need torchvision. It loads only beside the build of torch that it was made for, and one
# that is installed but does not load breaks transformers. So an image for the CPU has none.
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=pip,target=/etc/pip.conf \
    /opt/venv/bin/python -W ignore -c 'import sys, torch; sys.exit(bool(torch.version.cuda or torch.version.hip))' \
    || (/opt/venv/bin/pip install --no-cache-dir --find-links /wheels -c constraints.txt torchvision \
        && /opt/venv/bin/python -W ignore -c 'import torchvision') \
    || (echo "No torchvision that loads with this build of torch was found. Put one into WHEELS or the index." >&2 \
        && exit 1)
COPY pyproject.toml README.md LICENSE ./
COPY client client
COPY crds crds
COPY operator operator
COPY worker_image worker_image
# The wheel's extras to install, separated by commas.
ARG EXTRAS=worker,deepspeed,megatron,linear-attention
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=pip,target=/etc/pip.conf \
    DS_BUILD_OPS=0 /opt/venv/bin/pip install --no-cache-dir --find-links /wheels -c constraints.txt ".[${EXTRAS}]"

# GKE mounts the driver at /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES is left to the device plugin: set here, it would
# give a pod that asked for no GPU all of its node's.
ENV PATH=/opt/venv/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
# By number, or the kubelet cannot check runAsNonRoot.
USER 10001:10001
ENTRYPOINT ["python", "-m", "finetune_worker.agent"]

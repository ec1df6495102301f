# Built from the repository's root by `make images`.
# docs/reference/images.md covers other bases, and docs/how-to/run-without-the-internet.md building offline.

# Any image with Python 3.11 or later as `python3`, and its venv module.
ARG BASE=python:3.11-slim

# Empty, unless `--build-context wheels=FOLDER` replaces it.
FROM scratch AS wheels
WORKDIR /

FROM ${BASE} AS build
ARG PIP_NO_INDEX
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY client client
COPY crds crds
COPY operator operator
COPY worker_image worker_image
RUN --mount=type=bind,from=wheels,target=/wheels --mount=type=secret,id=pip,target=/etc/pip.conf \
    python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --find-links /wheels -c constraints.txt .

FROM ${BASE}
RUN groupadd --gid 10001 finetune && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home finetune
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1
# By number, or the kubelet cannot check runAsNonRoot.
USER 10001:10001
ENTRYPOINT ["python", "-m", "finetune_operator"]

# From the repository's root:  docker build -f operator/Dockerfile -t finetune-operator:0.1.0 .

# Any image with Python 3.11 or later as `python3`, and its venv module.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY crds crds
COPY operator operator
COPY worker_image worker_image
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt .

FROM ${BASE}
RUN groupadd --gid 10001 finetune && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home finetune
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH \
    PYTHONUNBUFFERED=1
# By number, or the kubelet cannot check runAsNonRoot.
USER 10001:10001
ENTRYPOINT ["python", "-m", "finetune_operator"]

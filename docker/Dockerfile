# docker build -f docker/Dockerfile --build-arg TORCH_VARIANT=cu130 -t shardflow .
ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
# "cpu", or one of PyTorch's CUDA builds, which bring the CUDA libraries with them.
ARG TORCH_VARIANT=cpu
ARG TORCH_VERSION=2.13.0
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libjpeg62-turbo-dev \
    && rm -rf /var/lib/apt/lists/*
RUN python -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}" --index-url "https://download.pytorch.org/whl/${TORCH_VARIANT}"
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE NOTICE ./
COPY shardflow shardflow
RUN SHARDFLOW_REQUIRE_EXTENSION=1 pip install --no-cache-dir ".[audio]"

FROM ${PYTHON_IMAGE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends libjpeg62-turbo \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 trainer
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /app
COPY examples examples
COPY docker/write-shards.sh docker/
USER 1000
CMD ["shardflow", "--help"]

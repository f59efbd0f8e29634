# The image for every node of a cluster, with or without GPUs. docs/guides/cluster.md has the steps.
# PyTorch's wheels bring CUDA 13 and NCCL, so the host needs only NVIDIA's driver: version 580 or newer.
FROM python:3.11-slim-bookworm

# Triton and the CPU kernels are compiled on first use, with this compiler and the base image's Python headers.
# KubeRay's health checks call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/couplformer
# The dependencies are a layer of their own, so that a change to the source does not fetch 6 GB again.
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY README.md LICENSE ./
COPY couplformer couplformer
COPY couplformer_settings couplformer_settings
COPY data_prep data_prep
COPY pipelines pipelines
RUN pip install --no-cache-dir --no-deps . \
    && useradd --create-home --uid 1000 ray

# With the first two, NVIDIA's container runtime mounts the driver, and refuses one that is too old.
# `video` mounts the library behind a card's hardware JPEG decoder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,video \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true
USER 1000
WORKDIR /home/ray
CMD ["couplformer", "--help"]

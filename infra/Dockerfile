# Build from the repository's root:
#   docker build -f infra/Dockerfile --target cpu  -t sluice:cpu  .
#   docker build -f infra/Dockerfile --target cuda -t sluice:cuda .
#
# torch's CUDA wheels bring their own libraries, so both images have one base. The host gives the driver.

FROM python:3.12-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/sluice/bin:$PATH

FROM base AS source
RUN python -m venv /opt/sluice
WORKDIR /build
COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY flows flows
COPY tasks tasks
COPY deployments deployments

FROM source AS build-cpu
RUN pip install --index-url https://download.pytorch.org/whl/cpu "torch>=2.9" "torchvision>=0.24" \
 && pip install ".[dask]"

FROM source AS build-cuda
RUN pip install ".[dask]"

FROM base AS runtime
RUN useradd --create-home --uid 10001 sluice
USER 10001
WORKDIR /home/sluice
# Prefect copies its UI before it serves it, and the environment is not writable.
ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/sluice/.prefect-ui \
    PYTHONUNBUFFERED=1
CMD ["sluice", "serve"]

FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/sluice /opt/sluice

FROM runtime AS cpu
COPY --from=build-cpu /opt/sluice /opt/sluice

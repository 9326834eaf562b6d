# For NVIDIA GPUs, and CPUs too: torch's wheels bring the CUDA libraries, and the host the driver.
#   docker build -t slotline .
# For CPUs alone, without CUDA or Triton:
#   docker build -t slotline:cpu --target cpu .
# docs/deployment.md says how to run them.

# constraints.txt pins the Python packages, and the base image's release the others.
# hadolint global ignore=DL3008,DL3013

ARG PYTHON_IMAGE=python:3.12-slim-bookworm

FROM ${PYTHON_IMAGE} AS source
ENV PATH=/opt/slotline/bin:$PATH \
    PIP_CONSTRAINT=/source/constraints.txt \
    PIP_NO_CACHE_DIR=1
WORKDIR /source
RUN python -m venv /opt/slotline
# torch is most of the image, so it comes before the code and stays cached when that changes.
COPY constraints.txt .

FROM source AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "${TORCH_INDEX}" torch
COPY . .
RUN pip install . && pip uninstall --yes triton

FROM source AS build-gpu
RUN pip install torch
COPY . .
RUN pip install .

FROM ${PYTHON_IMAGE} AS base
# Start-up compiles the CPU's kernels, or Triton's launchers against the headers that the Python image has.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it covers.
RUN useradd --create-home --uid 1000 slotline \
    && install --directory --owner slotline --group slotline /cache/models /cache/kernels
ENV PATH=/opt/slotline/bin:$PATH \
    HF_HOME=/cache/models \
    TRITON_CACHE_DIR=/cache/kernels \
    XDG_CACHE_HOME=/cache/kernels \
    SLOTLINE_LISTEN=0.0.0.0:50051
VOLUME ["/cache/models", "/cache/kernels"]
EXPOSE 50051
HEALTHCHECK --start-period=30m CMD ["slotline", "health"]
ENTRYPOINT ["slotline"]
CMD ["serve"]

FROM base AS cpu
COPY --from=build-cpu /opt/slotline /opt/slotline
USER 1000:1000

FROM base AS gpu
COPY --from=build-gpu /opt/slotline /opt/slotline
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin
USER 1000:1000

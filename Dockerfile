# One image for CPUs and NVIDIA GPUs: torch's wheels bring the CUDA libraries, and the host the driver.
#   docker build -t slotline .
#   docker run --gpus all -p 127.0.0.1:50051:50051 -v slotline-cache:/home/slotline/.cache slotline serve MODEL

FROM python:3.12-slim AS build
RUN python -m venv /opt/slotline
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/root/.cache/pip /opt/slotline/bin/pip install --constraint constraints.txt .

FROM python:3.12-slim
# Triton compiles its kernel launchers with a C compiler, at start-up.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 slotline \
    && install --directory --owner slotline /home/slotline/.cache
COPY --from=build /opt/slotline /opt/slotline
USER 1000
ENV PATH=/opt/slotline/bin:$PATH \
    SLOTLINE_LISTEN=0.0.0.0:50051 \
    TRITON_CACHE_DIR=/home/slotline/.cache/triton
EXPOSE 50051
HEALTHCHECK --start-period=10m CMD ["slotline", "health"]
ENTRYPOINT ["slotline"]
CMD ["serve"]

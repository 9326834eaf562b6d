# Two CPU replicas behind Envoy, with their traces in Jaeger.
#   docker compose -f deploy/compose/compose.yaml up --build
# gRPC is then on 127.0.0.1:50051, and the traces on http://127.0.0.1:16686.
name: slotline

services:
  slotline:
    build: { context: ../.., target: cpu }
    deploy: { replicas: 2 }
    environment:
      SLOTLINE_MODEL: ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      SLOTLINE_KV_SLOTS: "16384" # or each replica would size its pool as if it were alone
      SLOTLINE_CALLER_HEADER: x-caller # Envoy sets it.
      OMP_WAIT_POLICY: PASSIVE # The replicas share the cores.
      OTEL_EXPORTER_OTLP_ENDPOINT: http://collector:4317
    volumes:
      - models:/cache/models
    stop_grace_period: 40s # more than the drain's 25 s

  envoy:
    image: envoyproxy/envoy:v1.40.2
    volumes:
      - ./envoy.yaml:/etc/envoy/envoy.yaml:ro
    ports:
      - 127.0.0.1:50051:50051
    depends_on: [slotline]

  collector:
    image: otel/opentelemetry-collector:0.130.0
    volumes:
      - ./collector.yaml:/etc/otelcol/config.yaml:ro
    ports:
      - 127.0.0.1:8889:8889 # both replicas' metrics, at /metrics

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    ports:
      - 127.0.0.1:16686:16686

volumes:
  models:

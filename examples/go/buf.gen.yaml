version: v2
inputs:
  - directory: ../../proto
plugins:
  - { local: protoc-gen-go, out: ., opt: module=slotline }
  - { local: protoc-gen-go-grpc, out: ., opt: module=slotline }

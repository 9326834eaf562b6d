version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
  # Generate and GenerateStream share their messages, so that callers build one request type.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/slotline/v1/inference.proto]
    RPC_REQUEST_STANDARD_NAME: [proto/slotline/v1/inference.proto]
    RPC_RESPONSE_STANDARD_NAME: [proto/slotline/v1/inference.proto]
breaking:
  use:
    - FILE

"""The contract: generated protobuf messages and gRPC stubs."""

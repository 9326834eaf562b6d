"""The gRPC transport. It translates, calls the generation layer and maps errors. Protobuf types stop here."""

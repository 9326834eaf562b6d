# `buf generate` writes Go, Java and C++ stubs under gen/. Keep the languages that you need.
# On Debian, the plugins are in protoc-gen-go, protoc-gen-go-grpc, protobuf-compiler-grpc and
# protobuf-compiler-grpc-java-plugin. The Python stubs are committed: see `make stubs`.
version: v2
plugins:
  - { local: protoc-gen-go, out: gen/go }
  - { local: protoc-gen-go-grpc, out: gen/go }
  - { protoc_builtin: java, out: gen/java }
  - { local: grpc_java_plugin, out: gen/java }
  - { protoc_builtin: cpp, out: gen/cpp }
  - { local: grpc_cpp_plugin, out: gen/cpp }

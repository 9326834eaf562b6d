static_resources:
  listeners:
    - name: grpc
      address:
        socket_address: { address: 0.0.0.0, port_value: 50051 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: grpc
                stream_idle_timeout: 3600s # A unary call is silent until it ends.
                route_config:
                  # Names the caller for --caller-header, whatever the client sent. Here that is its address.
                  # With mutual TLS, as in a mesh, use its certificate's identity: %DOWNSTREAM_PEER_URI_SAN%.
                  request_headers_to_add:
                    - header: { key: x-caller, value: "%DOWNSTREAM_DIRECT_REMOTE_ADDRESS_WITHOUT_PORT%" }
                      append_action: OVERWRITE_IF_EXISTS_OR_ADD
                      keep_empty_value: true # Otherwise an empty identity would leave the client's own value.
                  virtual_hosts:
                    - name: slotline
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route:
                            cluster: slotline
                            timeout: 0s # The default would end every call after 15 s.
                            # Calls with one id reach one replica. Those with none are spread.
                            hash_policy:
                              - header: { header_name: slotline-request-id }
                            # A replica refuses before it sends headers, so another can take the call.
                            retry_policy:
                              retry_on: connect-failure,refused-stream,unavailable
                              num_retries: 2
                              host_selection_retry_max_attempts: 16
                              retry_host_predicate:
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config:
                                    "@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate
                tracing:
                  provider:
                    name: envoy.tracers.opentelemetry
                    typed_config:
                      "@type": type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig
                      service_name: envoy
                      grpc_service:
                        envoy_grpc: { cluster_name: collector }
                http_filters:
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: slotline
      type: STRICT_DNS # Compose answers with every replica's address.
      lb_policy: MAGLEV
      common_lb_config:
        healthy_panic_threshold: { value: 0 } # Never send a call to a replica that is not ready.
      circuit_breakers: # The replicas bound their own queues. The defaults allow 1,024 calls and 3 retries.
        thresholds:
          - { max_requests: 65536, max_pending_requests: 65536, max_retries: 65536 }
      health_checks:
        - grpc_health_check: {}
          interval: 1s
          no_traffic_interval: 1s
          timeout: 5s
          healthy_threshold: 1
          unhealthy_threshold: 1
      typed_extension_protocol_options: &http2
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: { http2_protocol_options: {} }
      load_assignment:
        cluster_name: slotline
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: slotline, port_value: 50051 }

    - name: collector
      type: STRICT_DNS
      typed_extension_protocol_options: *http2
      load_assignment:
        cluster_name: collector
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: collector, port_value: 4317 }

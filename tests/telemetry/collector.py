"""An OTLP receiver on loopback, over gRPC and HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.serving import wait_until


def attributes(owner):
    def plain(value):
        kind = value.WhichOneof("value")
        return [plain(v) for v in value.array_value.values] if kind == "array_value" else getattr(value, kind)

    return {pair.key: plain(pair.value) for pair in owner.attributes}


class _Service:
    def __init__(self, received, response):
        self._received, self._response = received, response

    def Export(self, request, context):
        self._received.append(request)
        return self._response


class Collector:
    """It listens for one protocol only. `env` points a server at it."""

    def __init__(self, protocol):
        self.traces, self.metrics = [], []
        port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_METRIC_EXPORT_INTERVAL": "500",
        }

    def _serve_grpc(self):
        server = grpc.server(ThreadPoolExecutor(2))
        traces = _Service(self.traces, trace_service_pb2.ExportTraceServiceResponse())
        metrics = _Service(self.metrics, metrics_service_pb2.ExportMetricsServiceResponse())
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(traces, server)
        metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(metrics, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.close = lambda: server.stop(0).wait()
        return port

    def _serve_http(self):
        routes = {
            "/v1/traces": (self.traces, trace_service_pb2.ExportTraceServiceRequest),
            "/v1/metrics": (self.metrics, metrics_service_pb2.ExportMetricsServiceRequest),
        }

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                received, message = routes[self.path]
                received.append(message.FromString(self.rfile.read(int(self.headers["content-length"]))))
                self.send_response_only(200)
                self.end_headers()

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.close = lambda: (server.shutdown(), server.server_close())
        return server.server_port

    def spans(self):
        batches = [batch for request in list(self.traces) for batch in request.resource_spans]
        return [span for batch in batches for scope in batch.scope_spans for span in scope.spans]

    def tree(self, request_id, method="Generate"):
        """Waits for a call's span, which ends last. Returns it, and its children by name."""

        def is_wanted(span):
            return method in span.name and attributes(span).get("slotline.request_id") == request_id

        (root,) = wait_until(lambda: list(filter(is_wanted, self.spans())), f"the span of {request_id}")
        return root, {span.name: span for span in self.spans() if span.parent_span_id == root.span_id}

    def latest_metrics(self):
        if not self.metrics:
            return {}
        (batch,) = self.metrics[-1].resource_metrics
        return {metric.name: metric for scope in batch.scope_metrics for metric in scope.metrics}

"""What a balancer and Prometheus read."""

import base64
import math
import re
import struct

import httpx
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.interop.programs import run
from tests.serving import PATIENCE

pytestmark = pytest.mark.interop


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_grpcurl_shows_the_load_report(server, method):
    request = '{"prompt": "The sky is", "max_new_tokens": 8}'
    output = run(
        "grpcurl", "-plaintext", "-v", "-d", request, server.target, f"slotline.v1.InferenceService/{method}"
    )
    trailers = output.partition("Response trailers received:")[2]
    (report,) = re.findall(r"^endpoint-load-metrics-bin: (\S+)$", trailers, re.M)
    fields = {
        field.field_number: field for field in UnknownFieldSet(Empty.FromString(base64.b64decode(report)))
    }
    # Balancers ignore a report unless it has rps_fractional and application_utilization: positive doubles.
    for number in (6, 9):
        assert fields[number].wire_type == 1
        assert 0 < struct.unpack("<d", fields[number].data.to_bytes(8, "little"))[0] < math.inf


def test_promtool_accepts_the_metrics(server):
    server.generate(prompt="The sky is", max_new_tokens=8)
    call = server.stream(request_id="monitored", prompt="The sky is", stopping={"ignore_eos": True})
    next(call)
    server.abort("monitored")
    with httpx.Client(base_url=f"http://{server.http}", timeout=PATIENCE, trust_env=False) as http:
        http.post(
            "/v1/completions", json={"model": "tiny", "prompt": "a", "max_tokens": 2}
        ).raise_for_status()
        metrics = http.get("/metrics").text
    for name in (
        "gen_ai_server_time_per_output_token",
        "slotline_abort_duration",
        "http_server_request_duration",
    ):
        assert f"# TYPE {name}_seconds histogram" in metrics
    run("promtool", "check", "metrics", input=metrics)

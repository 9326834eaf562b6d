"""What a balancer and Prometheus read."""

import base64
import json
import math
import re
import struct
from collections import defaultdict

import httpx
import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.e2e.helpers import ENDLESS
from tests.interop.programs import run
from tests.interop.replicas import FLAGS
from tests.manual import blocks
from tests.serving import PATIENCE, serve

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


def test_the_manuals_query_gives_tokens_by_team(folder, tmp_path):
    """promtool runs it over three real scrapes."""
    ((_, query),) = blocks("promql")
    series = defaultdict(list)
    with serve(folder, *FLAGS, "--caller-header", "x-team") as server:
        for _ in range(3):
            for team, ids in (("shop", [5, 6, 7]), ("search", [8])):
                fields = ENDLESS | {"tokens": {"ids": ids}, "max_new_tokens": 4}
                list(server.enqueue(metadata=[("x-team", team)], **fields))
            text = httpx.get(f"http://{server.http}/metrics", timeout=PATIENCE, trust_env=False).text
            for name, value in re.findall(r"^(slotline_\w+_tokens_total\S*) (\S+)$", text, re.M):
                series[name].append(value)
    # The day holds the last two of the three calls.
    tokens = {'{caller="shop"}': 14, '{caller="search"}': 10, "{}": 0}
    samples = [{"labels": labels, "value": value} for labels, value in tokens.items()]
    test = {
        "interval": "12h",
        "input_series": [{"series": name, "values": " ".join(values)} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "1d", "exp_samples": samples}],
    }
    (tmp_path / "test.json").write_text(json.dumps({"evaluation_interval": "12h", "tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test.json")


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

"""Two replicas behind Envoy, as deploy/compose/envoy.yaml configures it but for the addresses."""

import json
import logging
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import grpc
import pytest
import yaml

from tests.e2e.helpers import ENDLESS
from tests.interop.programs import ROOT, find
from tests.interop.replicas import FLAGS, Proxy, abort_all, outcomes, running, spread, traffic
from tests.serving import PATIENCE, serve, wait_until
from tests.telemetry.collector import Collector

pytestmark = pytest.mark.interop


def replica(folder, name):
    services = yaml.safe_load((ROOT / "deploy/compose/compose.yaml").read_text())["services"]
    header = services["slotline"]["environment"]["SLOTLINE_CALLER_HEADER"]
    return serve(folder, *FLAGS, "--served-name", name, "--caller-header", header)


@pytest.fixture
def a(folder):
    with replica(folder, "a") as server:
        yield server


@pytest.fixture
def b(folder):
    with replica(folder, "b") as server:
        yield server


@pytest.fixture
def collector():
    with closing(Collector("grpc")) as collector:
        yield collector


@pytest.fixture
def proxy(a, b, collector):
    config = yaml.safe_load((ROOT / "deploy/compose/envoy.yaml").read_text())
    targets = {"slotline": [a.target, b.target], "collector": [collector.env["OTEL_EXPORTER_OTLP_ENDPOINT"]]}
    for cluster in config["static_resources"]["clusters"]:
        ports = [int(target.rpartition(":")[2]) for target in targets[cluster["name"]]]
        cluster["type"] = "STATIC"
        cluster["load_assignment"]["endpoints"][0]["lb_endpoints"] = [
            {"endpoint": {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}}
            for port in ports
        ]
    with tempfile.TemporaryDirectory() as folder:  # pytest's folders can be too long for a socket's path
        config["static_resources"]["listeners"][0]["address"] = {"pipe": {"path": f"{folder}/grpc"}}
        file = Path(folder, "envoy.json")
        file.write_text(json.dumps(config))
        command = [find("envoy"), "--disable-hot-restart", "--concurrency", "1", "--config-path", file]
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: process.poll() is not None or Path(folder, "grpc").exists(), "Envoy")
                assert process.poll() is None
                proxy = Proxy(f"unix:{folder}/grpc")
                with proxy.channel:
                    grpc.channel_ready_future(proxy.channel).result(PATIENCE)
                    yield proxy
            finally:
                process.kill()


def test_abort_reaches_the_replica_by_its_metadata(proxy, a, b):
    on_a, on_b = spread(proxy, a, count=24)  # The hash depends on the ports, and both must get some.
    abort_all(proxy, on_a, "a")
    assert a.is_idle()
    assert running(b) == len(on_b)
    for call in on_b.values():
        call.cancel()
    b.wait_until_idle()
    assert outcomes(b) == ["cancelled"]


def test_a_bare_sigterm_fails_no_call(proxy, a):
    with traffic(proxy) as wait_for_answers:
        wait_for_answers("a")
        a.stop()
        a.finished.result(PATIENCE)
        wait_for_answers("b")


def test_it_names_the_caller_whatever_the_client_claims(proxy, caplog):
    caplog.set_level(logging.INFO, "slotline.calls")
    for claims in ([], ["boss"], ["boss", "chief"]):
        list(proxy.enqueue(max_new_tokens=1, metadata=[("x-caller", name) for name in claims], **ENDLESS))
    lines = [record.fields for record in caplog.records if record.name == "slotline.calls"]
    assert [line["caller"] for line in lines] == [lines[0]["caller"]] * 3
    assert len({line["x_request_id"] for line in lines}) == 3


def test_its_spans_reach_the_collector(proxy, collector):
    for _ in range(8):  # enough for a batch
        proxy.generate(max_new_tokens=1, **ENDLESS)
    wait_until(collector.spans, "Envoy's spans")

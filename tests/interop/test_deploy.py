"""The Dockerfile and deploy/, as their own tools read them, agree with the server and with each other."""

import functools
import json
import re
from pathlib import Path

import httpx
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.helpers import ENDLESS, Steps
from tests.interop.programs import ROOT, run
from tests.serving import PATIENCE, settings_from

pytestmark = pytest.mark.interop


def settings_under(variables, monkeypatch):
    """With the image's variables too. A variable that the server does not read fails the test."""
    variables = dict(re.findall(r"(SLOTLINE_\w+)=(\S+)", (ROOT / "Dockerfile").read_text())) | variables
    for name, value in variables.items():
        if name.startswith("SLOTLINE_"):
            before = settings_from()
            monkeypatch.setenv(name, value)
            assert settings_from() != before or value == before.model, f"{name} changes nothing"
    return settings_from()


def test_the_dockerfile_and_the_scripts_pass_their_linters():
    run("hadolint", ROOT / "Dockerfile")
    run("shellcheck", *ROOT.glob(".ci/*"), *ROOT.glob("examples/*.sh"))


def test_the_images_health_check_passes_only_while_serving(a):
    (command,) = re.findall(r"^HEALTHCHECK .*CMD (.*)$", (ROOT / "Dockerfile").read_text(), re.M)
    check = functools.partial(run, *json.loads(command), env={"SLOTLINE_TARGET": a.target})
    check()
    with Steps(a) as steps:
        steps.hold_at(1)
        call = a.enqueue(**ENDLESS)  # It keeps the drain from ending.
        a.stop()
        with pytest.raises(AssertionError, match=r"exited with 1:\s+state\s+DRAINING"):
            check()
        call.cancel()


def test_kubernetes(server, monkeypatch, tmp_path):
    built = tmp_path / "built.yaml"
    run("kustomize", "build", ROOT / "deploy/kubernetes", "--output", built)
    objects = list(yaml.safe_load_all(built.read_text()))
    assert run("kubernetes-validate", "--strict", built).count(" passed ") == len(objects)
    specs = {entry["kind"]: entry["spec"] for entry in objects}
    pod = specs["Deployment"]["template"]["spec"]
    (container,) = pod["containers"]
    settings = settings_under({entry["name"]: entry.get("value") for entry in container["env"]}, monkeypatch)

    ports = {port["name"]: f"0.0.0.0:{port['containerPort']}" for port in container["ports"]}
    assert ports == {"grpc": settings.listen, "http": settings.http}
    pause = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert pause + settings.drain_seconds < pod["terminationGracePeriodSeconds"]

    for kind in ("startup", "readiness", "liveness"):
        probe = container[f"{kind}Probe"]["grpc"]
        assert f"0.0.0.0:{probe['port']}" == settings.listen
        request = health_pb2.HealthCheckRequest(service=probe.get("service"))
        answer = health_pb2_grpc.HealthStub(server.channel).Check(request, timeout=PATIENCE)
        assert answer.status == answer.SERVING

    metrics = httpx.get(f"http://{server.http}/metrics", timeout=PATIENCE, trust_env=False).text
    for metric in specs["HorizontalPodAutoscaler"]["metrics"]:
        assert f"# TYPE {metric['pods']['metric']['name']} gauge" in metrics


def test_compose(monkeypatch):
    config = run(
        "docker-compose", "--file", ROOT / "deploy/compose/compose.yaml", "config", "--format", "json"
    )
    services = json.loads(config)["services"]
    replica = services["slotline"]
    settings = settings_under(replica["environment"], monkeypatch)
    assert settings.drain_seconds < int(replica["stop_grace_period"].removesuffix("s"))
    assert f" AS {replica['build']['target']}\n" in (ROOT / "Dockerfile").read_text()

    def mounted(service):
        return yaml.safe_load(Path(services[service]["volumes"][0]["source"]).read_text())

    addresses = {
        "{address}:{port_value}".format(**endpoint["endpoint"]["address"]["socket_address"])
        for cluster in mounted("envoy")["static_resources"]["clusters"]
        for endpoint in cluster["load_assignment"]["endpoints"][0]["lb_endpoints"]
    }
    receiver = mounted("collector")["receivers"]["otlp"]["protocols"]["grpc"]["endpoint"]
    collector = receiver.replace("0.0.0.0", "collector")
    assert addresses == {settings.listen.replace("0.0.0.0", "slotline"), collector}
    assert replica["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"] == f"http://{collector}"

    run("envoy", "--mode", "validate", "--config-path", services["envoy"]["volumes"][0]["source"])
    assert f"/{services['envoy']['image'].partition(':v')[2]}/" in run("envoy", "--version")

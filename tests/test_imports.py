"""The rules about who may import whom."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A room may import only those with a higher number.
DEPTH = {
    "app": 0,
    "rpc": 1,
    "rest": 1,
    "generation": 2,
    "text": 3,
    "engine": 3,
    "checkpoints": 4,
    "models": 5,
    "kernels": 6,
    "parallel": 7,
    "telemetry": 8,
    "security": 8,
    "limits": 8,
    "lanes": 8,
    "children": 9,
    "errors": 9,
}
WIRE = ("slotline.v1", "google.protobuf", "google.rpc", "grpc", "grpc_status", "grpc_health")
WITHOUT_TORCH = [
    "slotline.server.engine.scheduler.scheduler",
    "slotline.server.engine.cache.cache",
    "slotline.server.engine.cache.prefix_tree",
    "slotline.server.cli",
    "slotline.client._batch.run",
    "slotline.client._bench.run",
    "slotline.client._clients",
    "slotline.client._launch",
    "slotline.client._terminal",
    "slotline.v1.inference_pb2_grpc",
    "slotline.v1.tokenizer_pb2_grpc",
]


def within(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def layer_of(name):
    return name.split(".")[2] if name.startswith("slotline.server.") else None


def imports(module, source):
    """Absolute names, wherever in the file the import stands."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def is_allowed(module, imported):
    if within(module, "slotline.client"):
        return not within(imported, "slotline.server", "torch")
    ours, theirs = layer_of(module), layer_of(imported)
    if DEPTH.get(ours, 0) == 0:
        return not within(imported, "slotline.v1", "google.protobuf")
    if within(imported, *WIRE):
        return ours == "rpc"
    if within(imported, "slotline.client"):
        return False
    return theirs in (None, ours) or DEPTH.get(theirs, -1) > DEPTH[ours]


def violations(module, source):
    return [f"{module} imports {name}" for name in imports(module, source) if not is_allowed(module, name)]


def loaded_by(modules):
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_imports_point_one_way():
    found = []
    for path in [*ROOT.glob("server/**/*.py"), *ROOT.glob("client/**/*.py")]:
        module = ".".join(("slotline", *path.relative_to(ROOT).with_suffix("").parts))
        found += violations(module, path.read_text(encoding="utf-8"))
    assert found == []


def test_every_server_package_has_a_depth():
    assert {path.parent.name for path in ROOT.glob("server/*/*.py")} <= set(DEPTH)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("server.engine.runner", "from ..generation.call import Call"),
        ("server.engine.__init__", "from .. import generation"),
        ("server.kernels.gpu.norm", "def late():\n    from ...models import spec"),
        ("server.models.spec", "import slotline.server.engine.request"),
        ("server.generation.call", "from ..app.settings import Settings"),
        ("server.generation.call", "from slotline.v1 import inference_pb2"),
        ("server.app.lifecycle", "from google.protobuf.message import Message"),
        ("server.rest.routes", "from ..rpc import requests"),
        ("client.commands", "from slotline.server import cli"),
    ],
)
def test_a_wrong_import_is_caught(module, source):
    assert len(violations(f"slotline.{module}", source)) == 1


def test_the_scheduler_and_the_client_load_no_torch():
    assert not loaded_by(WITHOUT_TORCH) & {"torch", "transformers", "triton"}


def test_help_loads_nothing_slow():
    assert not loaded_by(["slotline.server.cli"]) & {"grpc", "numpy", "google.protobuf", "opentelemetry"}

"""`slotline serve` as a process: its flags, its log, its signals and its exit codes."""

import json
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from google.protobuf import json_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from slotline.server import cli
from slotline.server.app.settings import Settings
from slotline.server.engine.options import EngineOptions
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS
from tests.serving import PATIENCE, joined, serve_command, serve_process, settings_from

PARAMETERS = typer.main.get_command(cli.app).commands["serve"].params


def test_the_manual_lists_every_flag_with_its_variable_and_default():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    rows = re.findall(r"^\| `(--[a-z-]+|MODEL)[^`]*` \| `(SLOTLINE_\w+)` \| ([^|]+) \|", manual, re.MULTILINE)
    assert [row[:2] for row in rows] == [(p.opts[0].replace("model", "MODEL"), p.envvar) for p in PARAMETERS]
    for parameter, (_, variable, default) in zip(PARAMETERS, rows, strict=True):
        assert variable == f"SLOTLINE_{parameter.name.upper()}"
        if parameter.default is None or parameter.default is False:
            assert not default.startswith("`")
        else:
            assert default == f"`{parameter.default}`"


def test_flags_and_variables_reach_the_settings(monkeypatch):
    assert settings_from() == Settings()
    for name, value in {"MODEL": "m", "KV_SLOTS": "7", "NO_PREFIX_CACHE": "1", "DTYPE": "float16"}.items():
        monkeypatch.setenv(f"SLOTLINE_{name}", value)
    flags = "--kv-slots 9 --max-context 8 --max-running 3 --step-tokens 4 --device cuda:1 --revision r"
    engine = EngineOptions("cuda:1", "float16", 9, None, 8, 3, 4, prefix_cache=False)
    assert settings_from(*flags.split()) == Settings("m", "r", engine=engine)


@pytest.mark.parametrize(
    "flags",
    [
        *("--memory-fraction 0", "--memory-fraction nan", "--memory-fraction .5 --kv-slots 9"),
        *("--step-tokens 0", "--max-waiting 0", "--log-format xml"),
        *("--tls-cert c", "--tls-key k", "--tls-client-ca a"),
    ],
)
def test_bad_flags(flags):
    with pytest.raises(typer.BadParameter):
        settings_from(*flags.split())


def test_help_and_listening_need_no_slow_import():
    imports = ", ".join(f"slotline.server.{name}" for name in ("cli", "app.process", "app.lifecycle"))
    code = f"import sys, {imports}; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "tokenizers", "fastapi", "opentelemetry.sdk"} & set(modules.split())


def test_the_log_is_short_and_ends_with_a_request_that_works(smol):
    lines = smol.log.splitlines()
    end = next(index for index, line in enumerate(lines) if line.startswith("grpcurl"))
    assert len([line for line in lines[:end] if re.match(r"\d\d:\d\d:\d\d ", line)]) <= 6
    *_, data, target, method = shlex.split(lines[end])
    assert (target, method) == (smol.target, "slotline.v1.InferenceService/GenerateStream")
    stream = smol.inference.GenerateStream(json_format.ParseDict(json.loads(data), pb.GenerateRequest()))
    assert next(stream).text
    stream.cancel()
    smol.wait_until_idle()


def test_sigterm_drains_and_exits_with_zero(bare_folder):
    with serve_process(bare_folder, "--drain-seconds", PATIENCE, env={"SLOTLINE_KV_SLOTS": "1024"}) as server:
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        stream = server.stream(max_new_tokens=300, **ENDLESS)
        first = next(stream)
        server.process.terminate()
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert len(joined([first, *stream]).token_ids) == 300
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_while_loading_exits_with_zero(bare_folder, number):
    with serve_process(bare_folder, wait=False) as server:
        server.process.send_signal(number)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
        assert "Serving" not in server.log


def test_a_start_up_failure_gives_the_cause_and_no_traceback(tmp_path):
    result = subprocess.run(serve_command(tmp_path), capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 1
    assert "has no config.json" in result.stderr
    assert len(result.stderr.splitlines()) <= 4


FAULTY = """
from slotline.server import cli
from slotline.server.engine.scheduler.scheduler import Scheduler

submit = Scheduler.submit
Scheduler.submit = lambda self, request: 1 / 0 if request.priority else submit(self, request)
cli.main()
"""


def test_a_fatal_error_ends_the_call_and_exits_with_one(bare_folder):
    with serve_process(bare_folder, "--kv-slots", 64, entry=("-c", FAULTY)) as server:
        assert server.submit(priority=1, **ENDLESS).code().name == "UNAVAILABLE"
        assert server.process.wait(PATIENCE) == 1
        assert "must be restarted: ZeroDivisionError" in server.log

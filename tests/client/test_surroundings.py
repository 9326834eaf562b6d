"""The commands, under variables that were set for other programs."""

import os
import socket
import subprocess
import sys

import pytest
from slotline.client._endpoint import Endpoint

from tests.certificates import Authority
from tests.serving import ENTRY, PATIENCE


def test_health_needs_no_proxy_and_no_known_propagator(scripted):
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))  # It never listens.
        env = {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "no_proxy": "", "NO_PROXY": ""}
        result = subprocess.run(
            [sys.executable, *ENTRY, "health", "--target", scripted.target],
            env=os.environ | env | {"OTEL_PROPAGATORS": "xray"},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
    assert result.returncode == 0, result.stderr
    assert "Ignoring OTEL_PROPAGATORS" in result.stderr


@pytest.mark.parametrize(
    ("targets", "proxied"),
    [
        ("localhost:1 LOCALHOST 127.8.0.1:1 [::1]:1 0.0.0.0:1 dns:///localhost:1 ipv4:127.0.0.1:1", False),
        ("example.com:1 localhost.example.com:1 127.0.0.1.example.com:1 192.0.2.1:1", True),
    ],
)
def test_only_this_machine_is_spared_the_proxy(targets, proxied):
    for target in targets.split():
        assert dict(Endpoint(target)._options())["grpc.enable_http_proxy"] == proxied


def test_a_tilde_in_a_files_variable_is_the_home_folder(scripted, slotline, tmp_path):
    (tmp_path / "grammar").write_text('start: "a"')
    env = {"HOME": str(tmp_path), "SLOTLINE_LARK_GRAMMAR": "~/grammar"}
    assert slotline(scripted, "generate", "a", env=env).exit_code == 0
    env["SLOTLINE_TLS_CA"] = "~/ca.pem"
    assert slotline(scripted, "health", env=env).exit_code == 2
    Authority(tmp_path, "ca")
    assert (
        slotline(scripted, "health", env=env).exit_code == 1
    )  # The file is read, but this server has no TLS.

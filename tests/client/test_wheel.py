import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = {"client": "slotline/client", "server": "slotline/server", "proto/slotline/v1": "slotline/v1"}
NOT_SOURCE = ("client/pyproject.toml", "client/LICENSE")


@pytest.fixture
def checkout(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", ".*", "*.egg-info")
    for folder in PACKAGES:
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "LICENSE", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def sources(checkout, folders):
    return {
        f"{PACKAGES[folder]}/{path.relative_to(checkout / folder)}"
        for folder in folders
        for path in (checkout / folder).rglob("*")
        if path.is_file() and str(path.relative_to(checkout)) not in NOT_SOURCE
    }


def build(project, output):
    """Unpacks the project's wheel into `output`, and returns the names of its packages' files."""
    code = f"from setuptools import build_meta; build_meta.build_wheel({str(output)!r})"
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True)
    with zipfile.ZipFile(next(output.glob("*.whl"))) as wheel:
        wheel.extractall(output)
        return {name for name in wheel.namelist() if ".dist-info/" not in name}


def test_each_wheel_holds_its_source_files_and_nothing_else(checkout):
    everything, client = sources(checkout, PACKAGES), sources(checkout, ["client", "proto/slotline/v1"])
    assert {"slotline/client/py.typed", "slotline/v1/py.typed", "slotline/v1/inference.proto"} <= client
    assert build(checkout / "client", checkout / "small") == client
    assert build(checkout, checkout / "whole") == everything  # so the first build left nothing in the way

    def slotline(*arguments):
        code = "from slotline.client.program import main; main()"
        environment = os.environ | {"PYTHONPATH": str(checkout / "small")}
        return subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True)

    assert slotline("--version").stdout.startswith(b"slotline-client 0.")
    assert b"has no server" in slotline("serve", "model", "--kv-slots", "8").stderr


def test_the_two_distributions_agree_on_versions():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "client")
    )
    assert (client["version"], client["requires-python"]) == (whole["version"], whole["requires-python"])
    assert {requirement.partition(";")[0] for requirement in client["dependencies"]} < set(
        whole["dependencies"]
    )

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = {"client": "slotline/client", "server": "slotline/server", "proto/slotline/v1": "slotline/v1"}


def test_the_wheel_holds_every_source_file_and_nothing_else(tmp_path):
    expected = set()
    for folder, package in PACKAGES.items():
        copy = shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", ".*")
        )
        expected |= {f"{package}/{path.relative_to(copy)}" for path in copy.rglob("*") if path.is_file()}
    for path in [ROOT / "pyproject.toml", ROOT / "LICENSE", *ROOT.glob("README.md")]:
        shutil.copy(path, tmp_path)

    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)

    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert {"slotline/client/py.typed", "slotline/v1/py.typed", "slotline/v1/inference.proto"} <= expected

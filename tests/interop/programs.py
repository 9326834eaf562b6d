"""Other people's programs. One that is missing fails the test: a skip would pass unnoticed."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from tests.serving import PATIENCE

ROOT = Path(__file__).parents[2]
# buf comes with the Python packages, .ci/install fills build/programs, and Debian keeps HAProxy in sbin.
_PATH = os.pathsep.join(
    [sysconfig.get_path("scripts"), str(ROOT / "build/programs/bin"), os.environ["PATH"], "/usr/sbin"]
)


def find(program):
    return shutil.which(program, path=_PATH) or pytest.fail(
        f"{program} is not installed. On Debian, .ci/install installs it.", pytrace=False
    )


def run(program, *arguments, env=None, **options):
    """Returns what it printed. `env` adds to the environment, and `options` are subprocess.run's."""
    result = subprocess.run(
        [find(program), *map(str, arguments)],
        env=os.environ | {"PATH": _PATH} | (env or {}),
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE,
        **options,
    )
    assert result.returncode == 0, (
        f"{program} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
    )
    return result.stdout

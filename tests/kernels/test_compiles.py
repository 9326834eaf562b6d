import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_every_kernel_compiles_and_fits_shared_memory(capability):
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    if capability != 90:  # That card's machine code is searched for races, so it must be the server's own.
        environment["TRITON_DISABLE_LINE_INFO"] = "1"  # Only debuggers read it, and it slows the compiler.
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    assert (
        len({line.split()[0] for line in done.stdout.splitlines()})
        == {80: 38, 89: 39, 90: 40, 100: 40, 120: 39}[capability]
    )

"""Compiles the C kernels for this processor, keeps the result on disk, and loads it."""

import ctypes
import hashlib
import logging
import os
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

log = logging.getLogger(__name__)

SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_GCC = [
    "gcc",
    "-O3",
    "-march=native",
    "-fopenmp",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
]
_COMPILE_SECONDS = 120


class Library:
    def __init__(self, path: Path) -> None:
        loaded = ctypes.CDLL(str(path))  # its OpenMP is the one that torch has loaded, so they share threads

        def function(name: str, pointers: int, integers: int, floats: int) -> "ctypes._CFunctionType":
            arguments = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers + [ctypes.c_float] * floats
            return ctypes.CFUNCTYPE(None, *arguments)((name, loaded))

        self.lanes = ctypes.c_int.in_dll(loaded, "lanes").value  # 32-bit words in a vector register
        self.product = function("product", 4, 7, 0)
        self.normed_product = function("normed_product", 6, 9, 1)
        self.grouped_product = function("grouped_product", 5, 5, 0)
        self.widen_grouped = function("widen_grouped", 2, 2, 0)
        self.norm = function("norm", 4, 5, 1)
        self.rotate_and_store = function("rotate_and_store", 9, 8, 1)
        self.attend = function("attend", 9, 10, 2)
        self.attend_prompts = function("attend_prompts", 8, 8, 1)
        self.gated_delta = function("gated_delta", 9, 7, 1)


@cache
def library(dtype: torch.dtype) -> Library | None:
    """None leaves the work to the reference kernels."""
    if dtype not in (torch.float32, torch.bfloat16) or not SUPPORTED:
        return None
    # Linux lets a process use the matrix unit only once it has asked, and may refuse.
    macros = [f"-DBFLOAT16={int(dtype == torch.bfloat16)}", f"-DMAY_USE_AMX={int(torch.cpu._init_amx())}"]
    try:
        return Library(_compiled([*_GCC, *macros]))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:  # RuntimeError: no home folder
        log.warning(
            "Using slower CPU kernels. The fast ones need gcc and a writable XDG_CACHE_HOME: %s", error
        )
        return None


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    assert tensor.is_contiguous()
    return tensor.data_ptr()


def _compiled(gcc: list[str]) -> Path:
    # The compiler's macros name its version and this processor's instructions, so hosts can share a cache.
    macros = sorted(_run(*gcc, "-dM", "-E", "-x", "c", os.devnull).splitlines())
    key = hashlib.sha256(repr([gcc, macros, [source.read_bytes() for source in _SOURCES]]).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "slotline").expanduser()
    path = folder / f"{key.hexdigest()[:32]}.so"
    if not _is_whole(path):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other servers may be starting too
            built = Path(scratch, path.name)
            _run(*gcc, "-shared", "-fPIC", "-o", built, *(s for s in _SOURCES if s.suffix == ".c"), "-lm")
            code = built.read_bytes()
            built.write_bytes(
                code + hashlib.sha256(code).digest()
            )  # The loader ignores what follows the code.
            built.replace(path)
    return path


def _is_whole(path: Path) -> bool:
    """A power cut can leave a file short, and loading that would kill the process with SIGBUS."""
    content = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=_COMPILE_SECONDS)
    if done.returncode:
        raise subprocess.SubprocessError(done.stderr.strip())
    return done.stdout

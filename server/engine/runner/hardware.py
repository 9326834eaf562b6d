"""Chooses the device, and finds out how much of the machine this process may really use."""

import logging
import math
import os
import re
import resource
import subprocess
import warnings
from pathlib import Path

import psutil
import torch

from ...errors import StartupError

log = logging.getLogger(__name__)

_CGROUP = Path("/sys/fs/cgroup")
_DEVICES = Path("/dev")
_SMI_SECONDS = 30
_USE_THE_CPU = "or pass --device cpu to serve on the CPU"


def choose_device(name: str, local_rank: int = 0) -> torch.device:
    """A machine's ranks take the GPU that is named and those after it."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {name!r}.")
    if name == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as complaints:  # torch only warns of a driver that is too old
        warnings.simplefilter("always")
        usable = torch.cuda.is_available()
    if usable:
        return _checked_gpu(int(name.partition(":")[2] or 0) + local_rank, local_rank)
    if name == "auto" and not _has_nvidia_gpu():
        return torch.device("cpu")
    if torch.version.cuda is None:
        raise StartupError(f"This build of torch has no CUDA support. Install a CUDA build, {_USE_THE_CPU}.")
    cause = (
        "The host shows one, but libcuda.so.1 does not." if _has_nvidia_gpu() else "No NVIDIA GPU is visible."
    )
    if complaints:
        cause = str(complaints[0].message).splitlines()[0]
    raise StartupError(
        f"torch cannot use a GPU: {cause}\nIt needs a driver for CUDA {torch.version.cuda} on the "
        f"library path (LD_LIBRARY_PATH) and, in a container, `--gpus`. Provide them, {_USE_THE_CPU}."
    )


def _has_nvidia_gpu() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if any(_DEVICES.glob("nvidia[0-9]*")):  # even where nvidia-smi is off the path, or its driver is broken
        return True
    try:  # WSL has no such file.
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False, timeout=_SMI_SECONDS)
    except OSError:
        return False
    except subprocess.TimeoutExpired:  # on a GPU that has hung
        return True
    return listing.stdout.startswith(b"GPU")


def _checked_gpu(index: int, local_rank: int) -> torch.device:
    if index >= torch.cuda.device_count():
        need = f", which rank {local_rank} of --tensor-parallel needs" if local_rank else ""
        raise StartupError(
            f"There is no cuda:{index}{need}. The last GPU is cuda:{torch.cuda.device_count() - 1}."
        )
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        raise StartupError(
            f"{torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and the kernels "
            f"need 8.0 (A100, RTX 30) or later. Use a newer GPU, {_USE_THE_CPU}."
        )
    torch.cuda.set_device(index)
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # builds a C module against libcuda
    except Exception as error:
        raise StartupError(
            f"Triton cannot compile kernels here: {error}\nIt needs a C compiler, Python's headers and "
            f"libcuda.so.1. Install them (on Debian: gcc and python3-dev), {_USE_THE_CPU}."
        ) from error
    return torch.device("cuda", index)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free: int = psutil.virtual_memory().available
    if limit := _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes"):
        # Not the cgroup's own usage, which counts file cache that the kernel would give back.
        free = min(free, limit[0] - psutil.Process().memory_info().rss)
    for kind, used in ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")):  # ulimit -d and -v
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            free = min(free, most - getattr(psutil.Process().memory_info(), used, 0))
    return max(0, free)


def usable_cores() -> int:
    cores = torch.get_num_threads()  # physical cores within the affinity mask, or OMP_NUM_THREADS
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if quota else cores


def _cgroup_numbers(*files: str) -> list[int]:
    """Empty if there is no such limit: version 2 writes `max` for that, and version 1 writes -1."""
    try:
        words = [word for name in files for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []

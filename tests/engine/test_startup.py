"""Machines that cannot serve say why, and the pool and the threads follow what is really there."""

import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
from slotline.server.engine.runner import hardware
from slotline.server.errors import StartupError

from tests import folders
from tests.serving import serve

GIB = 1 << 30


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Stands in for what torch and nvidia-smi say of the GPUs."""

    def describe(card=None, usable=True, complaint=None, cuda="13.0", smi=None):
        def is_available():
            if complaint:
                warnings.warn(complaint, stacklevel=1)
            return bool(card) and usable

        listing = SimpleNamespace(stdout=b"GPU 0: a card" if card else b"No devices were found")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(hardware, "_DEVICES", tmp_path)
        monkeypatch.setattr(subprocess, "run", mock.Mock(return_value=listing, side_effect=smi))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: card[0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: card[1])

    return describe


H100, V100 = ("H100", (9, 0)), ("V100", (7, 0))


def test_auto_takes_the_cpu_where_there_is_no_gpu(machine):
    machine()
    assert hardware.choose_device("auto").type == "cpu"


@pytest.mark.parametrize(
    ("flag", "found", "cause"),
    [
        ("cuda", {}, "No NVIDIA GPU is visible"),
        ("auto", {"card": H100, "usable": False, "complaint": "The driver is too old"}, "driver is too old"),
        ("auto", {"card": H100, "usable": False, "cuda": None}, "no CUDA support"),
        ("auto", {"card": H100, "usable": False, "smi": subprocess.TimeoutExpired("", 1)}, "host shows one"),
        ("auto", {"card": V100}, "V100 has compute capability 7.0"),
    ],
)
def test_an_unusable_gpu_never_falls_back_to_the_cpu(machine, flag, found, cause):
    machine(**found)
    with pytest.raises(StartupError, match=f"(?s){cause}.*--device cpu"):
        hardware.choose_device(flag)
    assert hardware.choose_device("cpu").type == "cpu"


def test_a_device_file_shows_a_gpu_whose_driver_is_off_the_paths(machine, tmp_path):
    machine(card=H100, usable=False, smi=FileNotFoundError())
    (tmp_path / "nvidiactl").touch()
    assert hardware.choose_device("auto").type == "cpu"
    (tmp_path / "nvidia3").touch()
    with pytest.raises(StartupError, match=r"(?s)host shows one.*LD_LIBRARY_PATH"):
        hardware.choose_device("auto")


def test_the_gpu_image_looks_where_gke_mounts_the_driver():
    stage = (Path(__file__).parents[2] / "Dockerfile").read_text().partition("FROM base AS gpu")[2]
    assert "/usr/local/nvidia/lib64" in re.search(r"LD_LIBRARY_PATH=(\S+)", stage)[1].split(":")


def test_a_triton_that_cannot_compile_is_found_before_loading(machine, monkeypatch):
    def target():
        raise RuntimeError("Failed to find C compiler")

    machine(card=H100)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=target))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(runtime=SimpleNamespace(driver=driver)))
    with pytest.raises(StartupError, match=r"(?s)Failed to find C compiler.*gcc"):
        hardware.choose_device("auto")


@pytest.mark.parametrize(("flag", "cause"), [("cuda:1", "last GPU is cuda:0"), ("mps", "must be auto, cpu")])
def test_a_device_that_does_not_exist(machine, flag, cause):
    machine(card=H100)
    with pytest.raises(StartupError, match=cause):
        hardware.choose_device(flag)


@pytest.mark.parametrize(
    ("files", "cores", "limit"),
    [
        ({"cpu.max": "150000 100000", "memory.max": 64 * GIB}, 2, 64 * GIB),
        ({"cpu.max": "max 100000", "memory.max": "max"}, 96, None),
        (
            {
                "cpu/cpu.cfs_quota_us": 400000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 32 * GIB,
            },
            4,
            32 * GIB,
        ),
        (
            {
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2**63 - 4096,
            },
            96,
            None,
        ),
    ],
    ids=["cgroup 2", "cgroup 2 unlimited", "cgroup 1", "cgroup 1 unlimited"],
)
def test_a_container_on_a_large_host(tmp_path, monkeypatch, files, cores, limit):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(hardware, "_CGROUP", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 96)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=GIB))
    assert hardware.usable_cores() == cores
    assert hardware.free_bytes(torch.device("cpu")) == (limit - GIB if limit else 500 * GIB)


def test_the_pool_follows_free_memory_and_too_many_slots_are_refused(tmp_path, monkeypatch):
    folder = folders.save_llama(tmp_path, vocab_size=256)
    monkeypatch.setattr(hardware, "free_bytes", lambda device: 16 << 20)
    with pytest.raises(StartupError, match="slots fit") as refusal, serve(folder, "--kv-slots", 10**9):
        pass
    fitting = int(re.search(r"At most (\d+) slots fit", str(refusal.value))[1])
    with serve(folder, "--kv-slots", fitting) as server:
        assert server.health().load.total_kv_slots == fitting
    with serve(folder, "--memory-fraction", 0.25) as server:
        assert server.health().load.total_kv_slots == fitting // 4


@pytest.mark.gpu
def test_a_gpu_that_is_half_full_gets_a_pool_that_fits(tmp_path):
    folder = folders.save_llama(tmp_path, vocab_size=256)
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] // 2, dtype=torch.uint8, device="cuda")
    with (
        pytest.raises(StartupError, match="slots fit") as refusal,
        serve(folder, "--device", "cuda", "--kv-slots", 2**31 - 1, "--step-tokens", 16),
    ):
        pass
    spare = float(re.search(r"has ([\d.]+) GiB to spare", str(refusal.value))[1]) * GIB
    assert 0.8 * taken.nbytes < spare < 1.01 * taken.nbytes

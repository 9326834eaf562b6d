import gc
import os

import pytest

from tests.serving import SMOL, serve_process

# These take longest. Started last, one would leave the other workers idle.
FIRST = ("test_compiles.py", "test_agents.py", "test_limits.py", "test_one_machine.py", "test_families.py")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return os.cpu_count() + 1  # The extra one runs while tests of time limits wait.


def pytest_configure():
    gc.set_threshold(10_000)  # as `slotline serve` does


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports leave little garbage.
    try:
        return (yield)
    finally:
        gc.freeze()  # or each full collection walks all of torch and transformers
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        if not torch.cuda.is_available():
            for item in needing_gpu:
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct in float32, in a process of its own. Leave it idle and running."""
    with serve_process(SMOL, "--device", "cpu", "--dtype", "float32", "--kv-slots", 4096) as server:
        yield server

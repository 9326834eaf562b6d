import pytest

from tests.serving import SMOL, serve_process


def pytest_collection_modifyitems(items):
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

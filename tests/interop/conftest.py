import pytest

from tests import folders
from tests.interop.replicas import FLAGS
from tests.serving import serve


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    # The context is long, so that a request without a limit outlasts any client.
    folder = folders.save_llama(tmp_path_factory.mktemp("interop"), max_position_embeddings=65536)
    flags = ("--device", "cpu", "--served-name", "tiny", "--kv-slots", 65536, "--http", "127.0.0.1:0")
    with serve(folders.add_smol_tokenizer(folder), *flags) as server:
        yield server


@pytest.fixture
def server(_server):
    """A random Llama with SmolLM2's tokenizer. Every test that uses it also shows that it leaked no slot."""
    yield _server
    _server.wait_until_idle()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return folders.save_llama(
        tmp_path_factory.mktemp("replica"), vocab_size=256, max_position_embeddings=65536
    )


@pytest.fixture
def a(folder):
    with serve(folder, *FLAGS, "--served-name", "a") as replica:
        yield replica


@pytest.fixture
def b(folder):
    with serve(folder, *FLAGS, "--served-name", "b") as replica:
        yield replica

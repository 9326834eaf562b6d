import pytest

from tests import folders
from tests.e2e.helpers import Steps
from tests.serving import serve


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with SmolLM2's tokenizer, for tests to which real weights add nothing."""
    return folders.add_smol_tokenizer(folders.save_llama(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def bare_folder(tmp_path_factory):
    """A random Llama of 256 tokens with no tokenizer: the quickest to start and to step."""
    return folders.save_llama(tmp_path_factory.mktemp("bare"), vocab_size=256)


@pytest.fixture(scope="session")
def _tiny(tiny_folder):
    with serve(tiny_folder, "--device", "cpu", "--served-name", "tiny", "--kv-slots", 16384) as server:
        yield server


@pytest.fixture(scope="session")
def _bare(bare_folder):
    flags = ("--device", "cpu", "--kv-slots", 16384, "--step-tokens", 64, "--max-running", 8)
    with serve(bare_folder, *flags) as server:
        yield server


@pytest.fixture
def tiny(_tiny):
    """Every test that uses it also shows that it leaked no slot."""
    yield _tiny
    _tiny.wait_until_idle()


@pytest.fixture
def bare(_bare):
    yield _bare
    _bare.wait_until_idle()


@pytest.fixture
def steps(bare):
    with Steps(bare) as steps:
        yield steps

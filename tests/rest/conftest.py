import pytest

from tests import folders
from tests.rest.agent import serve_agent
from tests.rest.helpers import save_tool_llama, serve_http


@pytest.fixture(scope="session")
def _web(tmp_path_factory):
    with serve_http(save_tool_llama(tmp_path_factory.mktemp("rest")), "--kv-slots", 16384) as web:
        yield web


@pytest.fixture
def web(_web):
    """Every test that uses it also shows that it leaked no slot."""
    yield _web
    _web.grpc.wait_until_idle()


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """Quick to start, for tests that need a server of their own."""
    folder = folders.save_llama(tmp_path_factory.mktemp("small"), vocab_size=330)
    folders.add_sentencepiece(folder)
    return folder


@pytest.fixture(scope="session")
def agent_web(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("agent")) as web:
        yield web

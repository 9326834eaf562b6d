import pytest
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.text.constraints import matcher
from slotline.server.text.tokenizer_loading import load_tokenizer

from tests import folders

KINDS = {
    "byte-level": folders.add_smol_tokenizer,
    "sentencepiece": folders.add_sentencepiece,
    "python-pieces": folders.add_python_pieces,
    "python-bytes": folders.add_python_bytes,
}


def load(folder, name=None, trust_remote_code=False):
    return load_tokenizer(Checkpoint.open(str(folder), None), name, trust_remote_code)


@pytest.fixture(scope="session")
def tokenizers(tmp_path_factory):
    loaded = {}
    for kind, add in KINDS.items():
        folder = folders.save_config(tmp_path_factory.mktemp(kind.replace("-", "_")))
        add(folder)
        loaded[kind] = load(folder, trust_remote_code=kind.startswith("python"))
    return loaded


@pytest.fixture(scope="session", params=KINDS)
def tokenizer(request, tokenizers):
    return tokenizers[request.param]


@pytest.fixture(autouse=True)
def own_batch_of_masks():
    """A thread computes the masks of all that it has advanced together, and tests differ in vocabulary."""
    matcher._advanced.matchers.clear()

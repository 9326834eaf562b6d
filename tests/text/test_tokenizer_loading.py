import json

import pytest
from slotline.server.errors import StartupError

from tests import folders
from tests.text.conftest import load

TEXT = "The sky is blue,\nand  the 🦒 says 123."


@pytest.fixture
def folder(tmp_path):
    return folders.save_config(tmp_path)


def test_a_folder_may_have_no_tokenizer(folder):
    assert load(folder) is None


@pytest.mark.parametrize(
    "settings",
    [{}, {"tokenizer_class": "LLaMATokenizer", "bos_token": "", "eos_token": "", "unk_token": ""}, None],
    ids=["current", "old spelling", "no tokenizer_config.json"],
)
def test_only_a_sentencepiece_model(folder, settings):
    pieces = folders.add_sentencepiece(folder)
    if settings is None:
        (folder / "tokenizer_config.json").unlink()
    elif settings:
        folders.write_json(folder / "tokenizer_config.json", settings)
    tokenizer = load(folder)
    assert tokenizer.backend is not None
    assert tokenizer.encode(TEXT, add_special_tokens=False) == pieces.encode(TEXT)
    assert tokenizer.encode(TEXT, add_special_tokens=True) == pieces.encode(TEXT, add_bos=True)


def test_only_a_vocabulary_and_merges(folder, tokenizers):
    tokenizer = load(
        folders.add_smol_tokenizer(folder, ("vocab.json", "merges.txt", "tokenizer_config.json"))
    )
    assert tokenizer.backend is not None
    assert tokenizer.encode(TEXT, True) == tokenizers["byte-level"].encode(TEXT, True)


def test_truncation_and_padding_left_by_training_are_ignored(folder):
    folders.add_sentencepiece(folder)
    tokenizer = load(folder)
    expected = tokenizer.encode(TEXT, True)
    tokenizer.backend.enable_truncation(4)
    tokenizer.backend.enable_padding(length=100)
    tokenizer.backend.save(str(folder / "tokenizer.json"))
    assert load(folder).encode(TEXT, True) == expected


def test_a_checkpoints_code_runs_only_when_trusted_and_only_for_its_tokenizer(folder):
    pieces = folders.add_python_pieces(folder)
    config = json.loads((folder / "config.json").read_text())
    folders.write_json(folder / "config.json", config | {"auto_map": {"AutoConfig": "configuration_own.Own"}})
    (folder / "configuration_own.py").write_text("raise AssertionError('this must not run')")

    with pytest.raises(StartupError, match="--trust-remote-code"):
        load(folder)
    for name in (None, str(folder)):
        tokenizer = load(folder, name, trust_remote_code=True)
        assert type(tokenizer.wrapped).__name__ == "Own"
        assert tokenizer.encode(TEXT, add_special_tokens=False) == pieces.encode(TEXT)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer"}', "--tokenizer"),
        ("tokenizer.json", '{"version": "1.0", "trunc', "Cannot load the tokenizer"),
        ("tokenizer.model", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_broken_tokenizer_stops_start_up(folder, name, content, cause):
    (folder / name).write_text(content)
    with pytest.raises(StartupError, match=cause):
        load(folder)

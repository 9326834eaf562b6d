import json
import re
import tomllib
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers as rust
from huggingface_hub import hf_hub_download
from slotline.server.errors import StartupError
from slotline.server.text.tokenizer_loading import load_chat_template
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests import folders
from tests.models.direct import edited_copy
from tests.models.tiny import tiny
from tests.serving import serve
from tests.text.conftest import load

TEXT = "The sky is blue,\nand  the 🦒 says 123."


@pytest.fixture
def folder(tmp_path):
    return folders.save_config(tmp_path)


def test_a_folder_may_have_no_tokenizer(folder):
    assert load(folder) is None


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer_class": "LlamaTokenizer"},
        {"model_max_length": 2048},
        {"tokenizer_class": "LLaMATokenizer", "bos_token": "", "eos_token": "", "unk_token": ""},
        None,
    ],
    ids=["current", "silent on BOS", "no class", "old spelling", "no tokenizer_config.json"],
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


def save_whole(folder, template="$A", **settings):
    """The SentencePiece model as a tokenizer.json that frames a text by this template."""
    pieces = folders.add_sentencepiece(folder)
    backend = load(folder).backend
    marks = [("<s>", 1), ("</s>", 2)]
    backend.post_processor = rust.processors.TemplateProcessing(single=template, special_tokens=marks)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer.model").unlink()
    names = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    folders.write_json(folder / "tokenizer_config.json", names | settings)
    return pieces


def test_settings_left_by_training_change_no_prompt(folder):
    pieces = save_whole(
        folder, "<s> $A", tokenizer_class="PreTrainedTokenizerFast", split_special_tokens=True
    )
    backend = rust.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=100)
    backend.model.dropout = 0.9
    backend.save(str(folder / "tokenizer.json"))
    assert load(folder).encode(f"{TEXT}</s>", True) == [1, *pieces.encode(TEXT), 2]


@pytest.mark.parametrize(
    ("template", "settings", "prefix"),
    [
        ("$A", {"add_bos_token": True}, [1]),
        ("<s> $A", {"add_bos_token": True}, [1]),
        ("<s> $A", {"add_bos_token": False}, []),
        ("<s> $A", {"add_bos_token": False, "tokenizer_class": "PreTrainedTokenizerFast"}, [1]),
        ("<s> $A", {}, [1]),
        ("$A", {}, []),
        ("<s> $A </s>", {"add_bos_token": True, "add_eos_token": True}, [1]),
        ("$A </s>", {}, []),
    ],
)
def test_a_prompt_starts_as_the_model_was_trained_and_is_left_open(folder, template, settings, prefix):
    pieces = save_whole(folder, template, **settings)
    tokenizer = load(folder)
    assert tokenizer.encode(TEXT, True) == prefix + pieces.encode(TEXT)
    assert tokenizer.encode(TEXT, False) == pieces.encode(TEXT)


def test_add_eos_token_does_not_end_a_sentencepiece_prompt(folder):
    pieces = folders.add_sentencepiece(folder, add_eos_token=True)
    assert load(folder).encode(TEXT, True) == [1, *pieces.encode(TEXT)]


def test_t5_gets_the_ids_of_its_sentencepiece_model_and_then_eos():
    name, text = "google/flan-t5-small", " The  sky\n\nAnswer: "
    pieces = sentencepiece.SentencePieceProcessor(hf_hub_download(name, "spiece.model"))
    assert load(name).encode(text, True) == [*pieces.encode(text), 1]


@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer"])
def test_tokenizer_json_decides_whatever_class_is_named(folder, kind):
    folders.add_smol_tokenizer(folder)
    folders.edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)
    text, tokenizer = f"{TEXT}   4 cafe\u0301s\n\n", load(folder)
    ids = tokenizer.encode(text, False)
    assert ids == rust.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert b"".join(tokenizer.spell(token, False) for token in ids).decode() == text


def test_a_template_gets_the_names_that_only_the_class_knew(tmp_path):
    (file := tmp_path / "template").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    tokenizer = load("distilbert/distilgpt2")
    load_chat_template(tokenizer, file)
    rendered = tokenizer.wrapped.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert rendered == "<|endoftext|>a<|endoftext|>"


GPT4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize(("specials", "pattern"), [(1000, TEKKEN), (10, GPT4)], ids=["Tekken", "another"])
def test_mistrals_misconverted_tokenizer_gives_the_ids_of_its_own(folder, specials, pattern):
    """Mistral's own tokenizer is tiktoken, with its ranks after the special tokens."""
    merges = [("T", "h"), ("Th", "e"), ("'", "T"), ("h", "e"), ("e", "B"), ("1", "2")]
    tokens = [bytes([byte]) for byte in range(256)] + ["".join(pair).encode() for pair in merges]
    ranks = {token: specials + rank for rank, token in enumerate(tokens)}
    names = bytes_to_unicode()
    vocabulary = {f"<SPECIAL_{i}>": i for i in range(specials)}
    vocabulary |= {"".join(map(names.get, token)): i for token, i in ranks.items()}
    backend = rust.Tokenizer(rust.models.BPE(vocabulary, merges, ignore_merges=True))
    byte_level = rust.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = rust.pre_tokenizers.Split(rust.Regex(GPT4), "isolated")
    backend.pre_tokenizer = rust.pre_tokenizers.Sequence([split, byte_level])
    backend.decoder = rust.decoders.ByteLevel()
    backend.save(str(folder / "tokenizer.json"))
    folders.write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizerFast"})
    folders.edit_json(folder / "config.json", model_type="mistral")

    text = "'The' eBay of 1212, é 🦒"
    own = tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    assert load(folder).encode(text, False) == own.encode(text)


@pytest.mark.parametrize("vocabulary", [("tokenizer.json",), ("vocab.json", "merges.txt")])
def test_files_saved_on_windows(folder, vocabulary):
    def prompt():
        tokenizer = load(folder)
        load_chat_template(tokenizer, None)
        chat = tokenizer.wrapped.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
        return chat, tokenizer.encode(chat, False)

    folders.add_smol_tokenizer(folder, (*vocabulary, "tokenizer_config.json", "special_tokens_map.json"))
    folders.edit_json(folder / "tokenizer_config.json", drop=["added_tokens_decoder"])
    folders.write_json(folder / "added_tokens.json", {"<|im_start|>": 1})
    (folder / "chat_template.jinja").write_text("<|im_start|>user\n{{ messages[0].content }}\n<|im_end|>\n")
    expected = prompt()
    assert expected[0] == f"<|im_start|>user\n{TEXT}\n<|im_end|>"
    for path in sorted(folder.iterdir()):  # the template first
        path.write_text(path.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
        if path.suffix == ".jinja":
            assert prompt() == expected
    assert prompt() == expected


def test_a_template_in_another_encoding_is_named(folder):
    folders.add_sentencepiece(folder)
    (folder / "chat_template.jinja").write_text("{{ messages }}", encoding="utf-16")
    with pytest.raises(StartupError, match=r"chat_template\.jinja is not UTF-8"):
        load(folder)


def test_a_plain_install_has_what_the_supported_families_tokenizer_code_imports():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {"sentencepiece", "tiktoken"} <= {re.split("[<>=]", line)[0] for line in project["dependencies"]}


def test_qwen_1_is_served_with_its_own_tokenizer(tmp_path):
    folders.add_python_bytes(edited_copy(tiny("qwen1").folder, tmp_path))
    with serve(tmp_path, "--device", "cpu", "--kv-slots", 64, "--trust-remote-code") as server:
        answer = server.generate(prompt="a is", max_new_tokens=2, sampling={"logit_bias": {259: 100}})
    assert (answer.usage.prompt_tokens, answer.text) == (2, " is is")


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

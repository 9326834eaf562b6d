"""Mistral's folders, whose tokenizer is tekken.json alone. Mistral's own tokenizer is tiktoken."""

import base64
import shutil
from pathlib import Path

import pytest
import tiktoken

from tests import folders
from tests.models.tiny import tiny
from tests.serving import serve
from tests.text.conftest import load
from tests.text.test_tokenizer_loading import TEKKEN

SPECIALS = 40
TOKENS = [bytes([byte]) for byte in range(256)] + [b"Th", b"The", b"he", b"eB", b"12"]
LATER = "<unk> <s> </s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CALLS] [ARGS] [CALL_ID]"


def add_tekken(folder, version):
    """Its last token lies beyond the size that the model was trained with."""
    vocab = [{"token_bytes": base64.b64encode(token).decode()} for token in [*TOKENS, b"of"]]
    sizes = {"default_vocab_size": SPECIALS + len(TOKENS), "default_num_special_tokens": SPECIALS}
    content = {"config": {"pattern": TEKKEN, "version": version, **sizes}, "vocab": vocab}
    if version not in ("v3", "v7"):
        content["special_tokens"] = [{"rank": i, "token_str": text} for i, text in enumerate(LATER.split())]
    folders.write_json(folder / "tekken.json", content)
    return folder


def own_ids(text):
    ranks = {token: SPECIALS + rank for rank, token in enumerate(TOKENS)}
    return tiktoken.Encoding("own", pat_str=TEKKEN, mergeable_ranks=ranks, special_tokens={}).encode(text)


@pytest.mark.parametrize("version", ["v3", "v13"])
def test_the_ids_are_mistrals_own(tmp_path, version):
    tokenizer, text = load(add_tekken(folders.save_config(tmp_path), version)), "'The' eBay of 1212, é 🦒"
    assert tokenizer.encode(text, True) == [1, *own_ids(text)]
    assert b"".join(tokenizer.spell(token, False) for token in [3, *own_ids(text), 2]).decode() == text


TOOLS = '[AVAILABLE_TOOLS][{"a": 1}][/AVAILABLE_TOOLS]'


@pytest.mark.parametrize(
    ("version", "first", "call", "result", "last"),
    [
        ("v7", "", '[{"name": "f", "arguments": {"x": 1}, "id": "i"}]', "i[TOOL_CONTENT]R", TOOLS),
        ("v11", "", 'f[CALL_ID]i[ARGS]{"x": 1}', "i[TOOL_CONTENT]R", TOOLS),
        ("v13", TOOLS, 'f[ARGS]{"x": 1}', "R", ""),
    ],
)
def test_without_a_template_a_chat_takes_the_versions_format(tmp_path, version, first, call, result, last):
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "U"},
        {"role": "assistant", "tool_calls": [{"id": "i", "function": {"name": "f", "arguments": {"x": 1}}}]},
        {"role": "tool", "tool_call_id": "i", "content": "R"},
        {"role": "assistant", "content": "A"},
        {"role": "user", "content": "U"},
    ]
    wrapped = load(add_tekken(folders.save_config(tmp_path), version)).wrapped
    assert wrapped.apply_chat_template(messages, tools=[{"a": 1}], tokenize=False) == (
        f"<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]{first}[INST]U[/INST][TOOL_CALLS]{call}</s>"
        f"[TOOL_RESULTS]{result}[/TOOL_RESULTS]A</s>{last}[INST]U[/INST]"
    )


def test_a_template_in_chat_template_json_comes_after_the_tokenizers_own(tmp_path):
    folders.add_sentencepiece(folders.save_config(tmp_path))
    folders.write_json(tmp_path / "chat_template.json", {"chat_template": "old"})
    assert load(tmp_path).wrapped.chat_template == "old"
    (tmp_path / "chat_template.jinja").write_text("new")
    assert load(tmp_path).wrapped.chat_template == "new"


@pytest.mark.parametrize("template", [None, "<s>[INST]{{ messages[0].content }}[/INST]!"])
def test_a_mistral_3_folder_is_served(tmp_path, monkeypatch, template):
    add_tekken(shutil.copytree(tiny("mistral3").folder, tmp_path / "model"), "v7")
    if template:
        folders.write_json(tmp_path / "model/chat_template.json", {"chat_template": template})
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SLOTLINE_TOKENIZER", "~/model")
    with serve(tiny("mistral3").folder, "--device", "cpu", "--dtype", "float32", "--kv-slots", 64) as server:
        answer = server.generate(chat={"messages": [{"role": "user", "content": "The"}]}, max_new_tokens=3)
    prompt = [1, 3, *own_ids("The"), 4, *own_ids("!" if template else "")]
    assert answer.usage.prompt_tokens == len(prompt)
    assert answer.token_ids == tiny("mistral3").logprobs(prompt, answer.token_ids)[-3:].argmax(-1).tolist()

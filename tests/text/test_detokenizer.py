import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from slotline.server.text.detokenizer import Detokenizer

from tests.folders import save_config, write_json
from tests.text.conftest import load


def one_by_one(tokenizer, ids, context=(), keep_special=False):
    detokenizer = Detokenizer(tokenizer, keep_special, context)
    return [detokenizer.add([token]) for token in ids] + [detokenizer.flush()]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    text=st.lists(st.sampled_from(["The", " sky", " is", "🦒", " 龘", "\n", "  ", "é", ".", " ,", "\ufffd"]))
)
def test_text_comes_back_as_the_tokenizer_decodes_it(tokenizer, text):
    ids = tokenizer.encode("".join(text), add_special_tokens=False)
    assert "".join(one_by_one(tokenizer, ids)) == tokenizer.wrapped.decode(ids)


def test_grouping_never_changes_the_text(tokenizer):
    chance = random.Random(0)
    for _ in range(200):
        ids = [chance.randrange(340) for _ in range(8)]  # mostly single bytes, in invalid orders
        cut, detokenizer = chance.randrange(9), Detokenizer(tokenizer, False)
        grouped = detokenizer.add(ids[:cut]) + detokenizer.add(ids[cut:]) + detokenizer.flush()
        assert grouped == "".join(one_by_one(tokenizer, ids))


def test_a_character_waits_for_its_last_byte(tokenizer):
    ids = tokenizer.encode("a🦒", add_special_tokens=False)
    assert [text for text in one_by_one(tokenizer, ids) if text] == ["a", "🦒"]
    assert "".join(one_by_one(tokenizer, ids[:-1])) == "a\ufffd"
    assert "".join(one_by_one(tokenizer, ids[-1:], context=ids[:-1])) == "🦒"


def test_the_first_space_survives_after_a_prompt(tokenizer):
    prompt = tokenizer.encode("The sky is", add_special_tokens=True)
    answer = tokenizer.encode("The sky is blue", add_special_tokens=True)[len(prompt) :]
    assert "".join(one_by_one(tokenizer, answer, context=prompt)) == " blue"


def test_ids_beyond_the_tokenizer_have_no_text(tokenizer):
    first, second = tokenizer.encode("a,", add_special_tokens=False)
    assert "".join(one_by_one(tokenizer, [first, len(tokenizer.wrapped), 1 << 20, second])) == "a,"


@pytest.mark.parametrize(
    ("kind", "name"), [("byte-level", "<|im_end|>"), ("sentencepiece", "</s>"), ("python-bytes", "</s>")]
)
def test_special_tokens_show_only_on_request(tokenizers, kind, name):
    tokenizer = tokenizers[kind]
    ids = tokenizer.encode(f"a{name}", add_special_tokens=False)
    assert "".join(one_by_one(tokenizer, ids)) == "a"
    assert "".join(one_by_one(tokenizer, ids, keep_special=True)) == f"a{name}"


def test_a_unigram_answer_starts_without_a_space(tmp_path):
    tokenizer = load(save_config(tmp_path), "google/flan-t5-small")
    for text in ("Das Haus ist wunderbar.", "3 große Häuser"):
        assert "".join(one_by_one(tokenizer, tokenizer.encode(text, add_special_tokens=True))) == text


def test_byt5_writes_whole_characters(tmp_path):
    write_json(save_config(tmp_path) / "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"})
    tokenizer, text = load(tmp_path), "Grüße, 你好"
    ids = [byte + 3 for byte in text.encode()]
    assert tokenizer.encode(text, add_special_tokens=False) == ids
    assert "".join(one_by_one(tokenizer, [0, *ids, 300, 1])) == text

import pytest
from slotline.server.errors import StartupError
from slotline.server.text.eos import find_eos_ids

from tests import folders
from tests.text.conftest import load


def ends(tokenizer, chosen=()):
    ids = find_eos_ids([], tokenizer, chosen, len(tokenizer.wrapped))
    return {tokenizer.wrapped.convert_ids_to_tokens(token) for token in ids}


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("<|role|>{{ m.content }} <|end|>\n", {"<|end|>"}),
        ("<|role|>{{ m.content }}\n", {"<|role|>"}),
        ("{{ m.content }}{{ '<|end|>' if loop.last else '<|role|>' }}", {"<|end|>"}),
        ("### {{ m.role }}: {{ m.content }}\n", set()),
        ("{{ m.content }}.<|end|>", set()),
        ("{{ raise_exception('A system message must come first') }}", set()),
    ],
)
def test_the_template_shows_what_ends_a_turn(tmp_path, turn, expected):
    folders.add_sentencepiece(folders.save_config(tmp_path))
    tokenizer = load(tmp_path)
    tokenizer.wrapped.add_tokens(["<|role|>", "<|end|>"])
    tokenizer.wrapped.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    assert ends(tokenizer) == {"</s>", *expected}


def test_qwen_1_ends_at_markers_that_only_its_code_knows(tokenizers):
    assert ends(tokenizers["python-bytes"]) == {"<|im_start|>", "<|im_end|>"}


def test_an_operator_names_a_token_as_the_vocabulary_or_the_text_does(tokenizers):
    assert ends(tokenizers["byte-level"], ["<|endoftext|>", "\n"]) == {"<|im_end|>", "<|endoftext|>", "Ċ"}


@pytest.mark.parametrize("text", ["<|eot_id|>", ""])
def test_anything_but_one_token_is_refused(tokenizer, text):
    with pytest.raises(StartupError, match="is not one token"):
        ends(tokenizer, [text])


def test_a_name_needs_a_tokenizer():
    with pytest.raises(StartupError, match="needs a tokenizer"):
        find_eos_ids([2], None, ["</s>"], 10)

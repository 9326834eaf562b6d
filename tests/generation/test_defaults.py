"""What a checkpoint's files say about ending and banning, through real servers."""

import logging

import pytest
import torch
import transformers
from slotline.server.errors import StartupError
from slotline.v1 import inference_pb2 as pb

from tests import folders, scripted
from tests.models.direct import edited_copy
from tests.models.tiny import tiny
from tests.serving import serve

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
SMALL = ("--kv-slots", 256, "--dtype", "float32")
RUNS_ON = "Hello. Bye!<|im_end|>\n<|im_start|>user\nMore"
PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def _talker(tmp_path_factory):
    return scripted.build(tmp_path_factory.mktemp("talker"), RUNS_ON, eos="<|endoftext|>")


@pytest.fixture
def talker(_talker, tmp_path):
    """It writes past its turn. Its configs and its tokenizer name only token 0, <|endoftext|>."""
    return edited_copy(_talker, tmp_path)


@pytest.mark.parametrize("named_by", ["tokenizer", "template"])
def test_a_turn_ends_at_a_token_that_the_configs_leave_out(talker, named_by):
    if named_by == "tokenizer":
        folders.edit_json(talker / "tokenizer_config.json", eos_token="<|im_end|>")
        (talker / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with serve(talker, *SMALL) as server:
        answer = server.generate(chat=CHAT)
    assert (answer.text, answer.finish_reason) == ("Hello. Bye!", pb.FINISH_REASON_EOS)


def test_eos_token_adds_to_the_models_own(talker):
    with serve(talker, *SMALL, "--eos-token", "!", "--eos-token", "?") as server:
        answer = server.generate(chat=CHAT)
        assert (answer.text, answer.finish_reason) == ("Hello. Bye", pb.FINISH_REASON_EOS)
        assert server.generate(prompt="Hello. Bye!").token_ids == [2]


def test_chatglm3_ends_its_turn_at_the_next_speaker(tmp_path):
    folders.add_python_roles(edited_copy(tiny("chatglm3").folder, tmp_path))
    with serve(tmp_path, *SMALL, "--trust-remote-code") as server:
        reasons = [
            server.generate(prompt="a", max_new_tokens=2, sampling={"logit_bias": {role: 100}}).finish_reason
            for role in range(330, 334)  # system, user, assistant, observation
        ]
    assert reasons == [pb.FINISH_REASON_LENGTH, pb.FINISH_REASON_EOS] * 2


def test_stop_strings_join_the_callers(talker):
    folders.edit_json(talker / "generation_config.json", stop_strings=" By")
    with serve(talker, *SMALL) as server:
        answer = server.generate(chat=CHAT, stopping={"strings": ["!"]})
        assert (answer.text, answer.stop_string) == ("Hello.", " By")
        assert server.generate(chat=CHAT, stopping={"strings": ["."]}).text == "Hello"
        assert server.generate(chat=CHAT, constraint={"regex": "Hello. Bye!"}).text == "Hello. Bye!"


def greedy(**settings):
    config = transformers.GenerationConfig(**{"max_new_tokens": 24, "eos_token_id": 2} | settings)
    return tiny("llama").oracle.generate(torch.tensor([PROMPT]), generation_config=config)[0, 4:].tolist()


# Each is given the answer that no setting changes.
SETTINGS = {
    "suppress_tokens": lambda plain: {"suppress_tokens": [plain[1], 10**6]},
    "begin_suppress_tokens": lambda plain: {"begin_suppress_tokens": plain[:1]},
    "bad words": lambda plain: {"bad_words_ids": [[2], plain[5:6], [PROMPT[-1], plain[0]]]},
    "bad phrase": lambda plain: {"bad_words_ids": [plain[2:5]]},
    "repeats": lambda plain: {"sequence_bias": [[[9], 50.0]], "no_repeat_ngram_size": 3},
    "min_new_tokens": lambda plain: {"sequence_bias": [[[2], 50.0]], "min_new_tokens": 3},
    "min_length": lambda plain: {"sequence_bias": [[[2], 50.0]], "min_length": 7},
    "max_new_tokens": lambda plain: {"max_new_tokens": 5},
}


@pytest.mark.parametrize(
    ("name", "file"),
    [*((name, "generation_config.json") for name in SETTINGS), ("suppress_tokens", "config.json")],
)
def test_bans_and_ends_are_those_of_transformers(name, file, tmp_path):
    plain = greedy()
    settings = SETTINGS[name](plain)
    expected = greedy(**settings)
    assert expected != plain
    folders.edit_json(edited_copy(tiny("llama").folder, tmp_path) / file, **settings)
    if file == "config.json":
        (tmp_path / "generation_config.json").unlink()
    with serve(tmp_path, *SMALL) as server:
        most = None if name == "max_new_tokens" else 24
        assert server.generate(tokens={"ids": PROMPT}, max_new_tokens=most).token_ids == expected
        if name == "max_new_tokens":
            assert server.generate(tokens={"ids": PROMPT}, max_new_tokens=24).token_ids == plain
        if name == "suppress_tokens":
            fields = {"max_new_tokens": 24, "sampling": {"logit_bias": {plain[1]: 100}}}
            assert server.generate(tokens={"ids": PROMPT}, **fields).token_ids == expected


def test_the_log_names_what_is_not_applied(tmp_path, caplog):
    file = edited_copy(tiny("llama").folder, tmp_path) / "generation_config.json"
    folders.edit_json(file, num_beams=4, typical_p=1.0, max_length=20, stop_strings=["."])
    with caplog.at_level(logging.WARNING), serve(tmp_path, *SMALL):
        assert "are not applied: num_beams=4, stop_strings=['.']\n" in caplog.text


def test_a_bad_setting_stops_start_up(tmp_path):
    file = edited_copy(tiny("llama").folder, tmp_path) / "generation_config.json"
    folders.edit_json(file, suppress_tokens=["<pad>"])
    with pytest.raises(StartupError, match="suppress_tokens is not valid"), serve(tmp_path, *SMALL):
        pass

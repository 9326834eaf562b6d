"""What an answer holds, streamed or whole: its text, its end, its logprobs and its counts."""

import shutil

import pytest
from slotline.v1 import inference_pb2 as pb

from tests import folders
from tests.e2e.helpers import ENDLESS, live_call, random_ids, refused
from tests.serving import Connection, joined, serve, wait_until

COUNTING = {"prompt": "one, two, three, four,", "max_new_tokens": 12}
EOS, STOP, LENGTH = pb.FINISH_REASON_EOS, pb.FINISH_REASON_STOP, pb.FINISH_REASON_LENGTH


def both(server, **fields):
    """Returns the unary answer, having checked that the stream is the same."""
    unary, messages = server.submit(**fields), list(server.stream(**fields))
    whole, streamed = unary.result(), joined(messages)
    for name in ("text", "token_ids", "finish_reason", "stop_string"):
        assert getattr(streamed, name) == getattr(whole, name)
    for name in ("logprobs", "prompt_logprobs"):
        ours, theirs = getattr(streamed, name), getattr(whole, name)
        assert [entry.token_id for entry in ours] == [entry.token_id for entry in theirs]
        assert [entry.logprob for entry in ours] == pytest.approx(
            [entry.logprob for entry in theirs], abs=1e-4
        )
    assert streamed.usage.generated_tokens == whole.usage.generated_tokens == len(whole.token_ids)
    assert not any(m.finish_reason or m.HasField("usage") or m.model for m in messages[:-1])
    return whole


def forcing(token):
    return {"logit_bias": {token: 100}}


def test_characters_are_never_split(smol):
    requests = [{"prompt": "🦒 龘 🦒 龘 🦒 龘", "max_new_tokens": count} for count in range(1, 21)]
    calls = [(smol.submit(output={"logprobs": True}, **r), smol.stream(**r)) for r in requests]
    texts = []
    for unary, stream in calls:
        whole, messages = unary.result(), list(stream)
        assert joined(messages).text == whole.text
        assert not any("\ufffd" in message.text for message in messages[:-1])
        assert b"".join(entry.utf8 for entry in whole.logprobs).decode(errors="replace") == whole.text
        texts.append(whole.text)
    assert "🦒" in texts[-1]
    assert any(text.endswith("\ufffd") for text in texts)


def test_a_stop_string_across_tokens(smol):
    answer = both(smol, stopping={"strings": ["ven, eig", "nine"]}, output={"logprobs": True}, **COUNTING)
    assert (answer.text, answer.finish_reason, answer.stop_string) == (" five, six, se", STOP, "ven, eig")
    assert [entry.text for entry in answer.logprobs] == [" five", ",", " six", ",", " seven", ",", " eight"]
    assert smol.is_idle()


def test_the_prompt_never_matches_and_held_text_is_flushed(smol):
    answer = both(
        smol, stopping={"strings": ["three", "four, five", "six!"]}, **COUNTING | {"max_new_tokens": 3}
    )
    assert (answer.text, answer.finish_reason, answer.stop_string) == (" five, six", LENGTH, "")


def test_stop_strings_wait_for_min_new_tokens(smol):
    answer = both(smol, stopping={"strings": [","], "min_new_tokens": 2}, **COUNTING)
    assert (answer.text, len(answer.token_ids)) == (" five, six", 4)


def test_a_stop_string_in_the_last_token_outranks_the_length(smol):
    answer = both(smol, stopping={"strings": ["iv"]}, **COUNTING | {"max_new_tokens": 1})
    assert (answer.text, answer.finish_reason) == (" f", STOP)


def test_a_chat_is_answered_and_ends_by_itself(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = smol.generate(
        chat={"messages": messages}, max_new_tokens=100, output={"keep_special_tokens": True}
    )
    assert "Paris" in answer.text
    assert "<|im_end|>" not in answer.text
    assert (answer.finish_reason, answer.token_ids[-1]) == (EOS, 2)
    timing = answer.timing
    assert (
        0 < timing.queued.ToNanoseconds() < timing.first_token.ToNanoseconds() < timing.total.ToNanoseconds()
    )


def test_every_eos_id_ends_the_answer(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    folders.write_json(folder / "generation_config.json", {"eos_token_id": [2, 30]})
    with serve(folder, "--kv-slots", 256) as server:
        for eos in (2, 30):
            request = {"prompt": "Hello", "max_new_tokens": 4, "sampling": forcing(eos)}
            answer = both(server, **request)
            assert (list(answer.token_ids), answer.text, answer.finish_reason) == ([eos], "", EOS)
            answer = both(server, stopping={"ignore_eos": True}, **request)
            assert (list(answer.token_ids), answer.finish_reason) == ([eos] * 4, LENGTH)
            assert answer.text == {2: "", 30: "...."}[eos]
            answer = both(server, stopping={"min_new_tokens": 2}, **request)
            assert (list(answer.token_ids).index(eos), answer.finish_reason) == (2, EOS)


def test_a_stop_id_is_in_the_ids_and_not_in_the_text(tiny):
    answer = both(tiny, prompt="Hello", sampling=forcing(30), stopping={"token_ids": [30]})
    assert (list(answer.token_ids), answer.text, answer.finish_reason) == ([30], "", STOP)


def test_special_tokens_can_be_kept(tiny):
    request = {"prompt": "Hello", "max_new_tokens": 2, "sampling": forcing(1)}
    assert both(tiny, **request).text == ""
    assert both(tiny, output={"keep_special_tokens": True}, **request).text == "<|im_start|>" * 2


@pytest.mark.parametrize("add", [folders.add_sentencepiece, folders.add_python_pieces])
def test_a_sentencepiece_answer_keeps_its_first_space(tmp_path, add):
    pieces = add(folders.save_config(tmp_path, vocab_size=384))
    with serve(tmp_path, "--random-weights", "--trust-remote-code", "--kv-slots", 256) as server:
        request = {"prompt": "The sky is", "max_new_tokens": 2}
        assert both(server, sampling=forcing(pieces.piece_to_id("▁is")), **request).text == " is is"
        assert both(server, sampling=forcing(383), output={"top_logprobs": 3}, **request).text == ""
        with refused("FAILED_PRECONDITION", "--chat-template"):
            server.generate(chat={"messages": [{"role": "user", "content": "Hello"}]})


def test_no_new_tokens_only_scores_the_prompt(tiny):
    answer = both(
        tiny, prompt="The sky is blue", max_new_tokens=0, output={"prompt_logprobs": True, "top_logprobs": 2}
    )
    assert [entry.text for entry in answer.prompt_logprobs] == [" sky", " is", " blue"]
    assert all(len(entry.top) == 2 and entry.logprob < 0 for entry in answer.prompt_logprobs)
    assert (list(answer.token_ids), list(answer.logprobs), answer.finish_reason) == ([], [], LENGTH)


def test_a_cached_prompt_is_still_scored_in_full(bare):
    request = {"tokens": {"ids": random_ids(150, "scored")}, "max_new_tokens": 1}
    cold = bare.generate(output={"prompt_logprobs": True}, **request)
    assert bare.generate(**request).usage.cached_prompt_tokens == 149
    assert bare.generate(cache_salt="another tenant", **request).usage.cached_prompt_tokens == 0
    again = both(bare, output={"prompt_logprobs": True}, **request)
    assert [entry.token_id for entry in again.prompt_logprobs] == request["tokens"]["ids"][1:]
    assert [e.logprob for e in again.prompt_logprobs] == pytest.approx(
        [e.logprob for e in cold.prompt_logprobs], abs=1e-4
    )


def test_eight_long_prompts_are_scored_at_once(bare_folder):
    with serve(bare_folder, "--kv-slots", 65536) as server:
        prompts = [random_ids(8000, seed) for seed in range(8)]
        request = {"max_new_tokens": 0, "output": {"prompt_logprobs": True}}
        streams = [server.stream(tokens={"ids": ids}, **request) for ids in prompts]
        for ids, stream in zip(prompts, streams, strict=True):
            messages = list(stream)
            assert max(message.ByteSize() for message in messages) < 1 << 16
            scores = joined(messages).prompt_logprobs
            assert [entry.token_id for entry in scores] == ids[1:]
        alone = server.generate(tokens={"ids": prompts[-1]}, cache_salt="cold", **request).prompt_logprobs
        assert [e.logprob for e in scores] == pytest.approx([e.logprob for e in alone], abs=1e-4)


def test_many_logprobs_come_in_order_across_deltas(tiny):
    output = {"logprobs": True, "prompt_logprobs": True, "top_logprobs": 20}
    answer = both(tiny, prompt="🦒 " * 40, max_new_tokens=110, output=output, stopping={"ignore_eos": True})
    assert [entry.token_id for entry in answer.logprobs] == list(answer.token_ids)
    assert all(entry.top[0].token_id == entry.token_id for entry in answer.logprobs)
    assert len(answer.prompt_logprobs) == answer.usage.prompt_tokens - 1


def test_a_prompt_is_cut_only_on_request(bare):
    ids = random_ids(9000, "long")
    cut = bare.generate(tokens={"ids": ids}, keep_last_prompt_tokens=10, max_new_tokens=5)
    assert cut.usage.prompt_tokens == 10
    assert (
        cut.token_ids
        == bare.generate(tokens={"ids": ids[-10:]}, keep_last_prompt_tokens=99, max_new_tokens=5).token_ids
    )


def test_the_id_comes_before_the_first_token(bare, steps):
    steps.hold_at(1)
    named = bare.enqueue(max_new_tokens=1, metadata=[("slotline-request-id", "from metadata")], **ENDLESS)
    unnamed = bare.enqueue(max_new_tokens=1, **ENDLESS)
    ids = [dict(call.initial_metadata())["slotline-request-id"] for call in (named, unnamed)]
    steps.resume()
    assert ids == [next(named).request_id, next(unnamed).request_id]
    assert ids[0] == "from metadata"


def test_the_first_token_does_not_wait_for_the_second(bare, steps):
    steps.hold_at(2)
    stream = bare.stream(**ENDLESS)
    assert len(next(stream).token_ids) == 1
    stream.cancel()


def test_higher_priority_starts_sooner(bare, steps):
    steps.hold_at(1)
    calls = [bare.enqueue(max_new_tokens=1, **ENDLESS)]
    steps.wait_until_held()
    prompts = {priority: random_ids(64, f"priority {priority}") for priority in (-1, 0, 5)}
    for priority, ids in prompts.items():
        calls.append(bare.enqueue(tokens={"ids": ids}, priority=priority, max_new_tokens=1))
    steps.resume()
    assert all(next(call).token_ids for call in calls)
    assert steps.launched[1:] == [[prompts[5]], [prompts[0]], [prompts[-1]]]


def test_a_reader_that_stalls_loses_nothing_and_holds_up_nobody(bare):
    request = ENDLESS | {"max_new_tokens": 400, "output": {"top_logprobs": 20}}
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    slow = Connection(bare.target, small_window)
    with slow.channel:
        stalled = slow.stream(request_id="stalled", **request)
        first = next(stalled)
        other = bare.generate(**request)
        wait_until(lambda: not live_call(bare, "stalled"))
        assert bare.is_idle()
        assert joined([first, *stalled]).token_ids == other.token_ids


def test_a_burst_of_thousands_of_calls_is_all_answered(bare_folder):
    with serve(bare_folder, "--kv-slots", 1024) as server:
        calls = [server.submit(max_new_tokens=1, **ENDLESS) for _ in range(3000)]
        assert len({call.result().request_id for call in calls}) == 3000

"""However a request ends, it ends with an answer or an error, and its slots return."""

import openai
import pytest

from tests.e2e.helpers import Steps
from tests.rest.helpers import ENDLESS, HELLO, MODEL, read_error, read_events
from tests.serving import wait_until

LIGHTLLM = {"max_new_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def steps(web):
    with Steps(web.grpc) as steps:
        yield steps


def live_calls(web):
    return list(web.grpc.server.generator._by_id.values())


@pytest.mark.parametrize(
    ("path", "body", "count"),
    [
        *(
            (path, ENDLESS | fields | {"stream": stream}, count)
            for stream in (False, True)
            for path, fields, count in [
                ("/v1/chat/completions", {"messages": HELLO}, 1),
                ("/v1/chat/completions", {"messages": HELLO, "n": 3}, 3),
                ("/v1/completions", {"prompt": ["a", "b"], "n": 2}, 4),
            ]
        ),
        ("/generate", {"inputs": "a", "parameters": LIGHTLLM | {"n": 2}}, 2),
        ("/generate_stream", {"inputs": "a", "parameters": LIGHTLLM}, 1),
    ],
)
def test_a_disconnect_frees_every_choices_slots(web, steps, path, body, count):
    steps.hold_at(3)
    with web.unread(path, **body):
        steps.wait_until_held()
        wait_until(lambda: sum(call.request is not None for call in live_calls(web)) == count)
        calls = live_calls(web)
        assert not web.grpc.is_idle()
    wait_until(lambda: all(call.aborting for call in calls), "the disconnect to be seen")
    web.grpc.health()  # The event loop has finished that turn, so the engine has been told.
    steps.resume()
    web.grpc.wait_until_idle()
    assert len(steps.launched) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_one_refused_prompt_ends_those_that_were_accepted(web, steps, stream):
    steps.hold_at(1)
    error = web.refusal("/v1/completions", prompt=[[1], [2], [49152], [3]], stream=stream, **ENDLESS)
    assert "49152" in error["message"]
    steps.resume()
    web.grpc.generate(tokens={"ids": [9]}, max_new_tokens=1)
    web.grpc.wait_until_idle()
    assert steps.holding([1]) <= 1 and steps.holding([2]) <= 1 and steps.holding([3]) == 0


def test_a_caller_that_leaves_in_the_middle_of_its_body_is_no_error(web, caplog):
    caplog.set_level("INFO", "slotline")
    with web.connect() as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    wait_until(lambda: caplog.records, "its log line")
    assert [(record.levelname, record.fields["code"]) for record in caplog.records] == [("INFO", "CANCELLED")]


def test_a_failed_step_is_a_500_or_a_streams_last_event(web, steps):
    steps.error = RuntimeError("broken")
    assert web.refusal("/v1/completions", 500, prompt="a", n=2)["type"] == "server_error"
    web.grpc.wait_until_idle()
    steps.error = RuntimeError("broken")
    stream = web.openai.chat.completions.create(model=MODEL, messages=HELLO, n=2, max_tokens=4, stream=True)
    with pytest.raises(openai.APIError, match="its log has the cause"):
        list(stream)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "stream": True, **ENDLESS}),
        ("/generate_stream", {"inputs": "a", "parameters": LIGHTLLM}),
    ],
)
def test_the_callers_id_is_kept_from_reuse_and_reaches_abort(web, steps, path, body):
    headers = {"slotline-request-id": "job-1"}
    steps.hold_at(2)
    with web.http.stream("POST", path, json=body, headers=headers) as response:
        assert response.headers["slotline-request-id"] == "job-1"
        assert read_error(web.http.post(path, json=body, headers=headers), 409)["code"] == "already_exists"
        steps.resume()
        assert web.grpc.abort("job-1").aborted
        response.read()
    last = [event for event in read_events(response) if event != "[DONE]"][-1]
    assert last.get("choices", [last])[0]["finish_reason"] == "abort"


def test_an_id_that_cannot_be_a_header_is_refused(web):
    response = web.http.post("/generate", json={"inputs": "a"}, headers={"slotline-request-id": b"caf\xe9"})
    assert read_error(response, 400)["param"] == "slotline-request-id"

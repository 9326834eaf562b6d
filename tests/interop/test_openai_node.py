"""OpenAI's official Node client."""

import json
from pathlib import Path

import pytest

from tests.interop.programs import run
from tests.rest.helpers import HELLO, MODEL, save_tool_llama, serve_http
from tests.serving import wait_until

pytestmark = pytest.mark.interop


def test_it_generates_streams_calls_tools_and_hangs_up(tmp_path):
    with serve_http(save_tool_llama(tmp_path), "--kv-slots", 8192) as web:
        script = Path(__file__).with_name("openai_client.mjs")
        seen = json.loads(run("node", script, f"http://{web.grpc.http}/v1"))
        wait_until(lambda: 'outcome="cancelled"' in web.http.get("/metrics").text, "the hang-up to count")
        web.grpc.wait_until_idle()

        text = web.grpc.generate(prompt="The sky is", max_new_tokens=5).text
        fields = {"chat": {"messages": HELLO}, "max_new_tokens": 5, "output": {"logprobs": True}}
        answers = [web.grpc.generate(**fields, sampling={"seed": seed}) for seed in (1, 2)]

    tokens = [[entry.text for entry in answer.logprobs] for answer in answers]
    chat = {"texts": [answer.text for answer in answers], "tokens": tokens, "generated": 10}
    assert seen == {
        "model": MODEL,
        "chat": chat,
        "streamedChat": chat,
        "text": text,
        "streamedText": text,
        "parsed": {"ok": True},
        "calls": [["confirm", {"ok": True}]],
        "error": [True, "top_p"],
    }

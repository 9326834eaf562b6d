"""Runs the manual's grpcurl and curl commands."""

import base64
import json

import pytest

from tests import folders
from tests.interop.programs import run
from tests.manual import aimed_at, commands, each
from tests.models import seeing
from tests.serving import serve

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its context is short, because some examples set no limit."""
    folder = folders.add_smol_tokenizer(folders.save_llama(tmp_path_factory.mktemp("manual")))
    with serve(folder, "--device", "cpu", "--http", "127.0.0.1:0", "--max-context", 128) as server:
        yield server


@each(commands(), r"^grpcurl ")
def test_grpcurl(server, example):
    printed = run("sh", "-c", aimed_at(server, example))
    if example.endswith("/Abort"):  # its call has ended by now
        assert not json.loads(printed).get("aborted")
    else:
        assert "FINISH_REASON_" in printed


@each(commands(), r"^curl ")
def test_curl(server, example):
    answer = json.loads(run("sh", "-c", aimed_at(server, example), env={"no_proxy": "127.0.0.1"}))
    assert answer.keys() & {"choices", "generated_text", "tokens", "prompt"}


def test_grpcurl_sends_a_picture():
    data = seeing.encoded(seeing.noise(0, 40, 24))
    fields = {"max_new_tokens": 4, "output": {"logprobs": True}}

    def chat(data):
        return {"messages": [{"role": "user", "parts": [{"image": {"data": data}}, {"text": "a b"}]}]}

    with serve(seeing.seeing("qwen3.5").folder, "--device", "cpu", "--no-prefix-cache") as server:
        body = json.dumps({"chat": chat(base64.b64encode(data).decode()), **fields})
        answer = run(
            "grpcurl", "-plaintext", "-d", body, server.target, "slotline.v1.InferenceService/Generate"
        )
        expected = [entry.logprob for entry in server.generate(chat=chat(data), **fields).logprobs]
    assert [entry["logprob"] for entry in json.loads(answer)["logprobs"]] == pytest.approx(expected, abs=1e-5)

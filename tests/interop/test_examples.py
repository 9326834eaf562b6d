"""The clients in examples/, and the stubs that buf makes."""

import json
import re
import shutil

import pytest

from tests.interop.programs import ROOT, find, run

pytestmark = pytest.mark.interop

EXAMPLES = ROOT / "examples"


@pytest.fixture
def answer(server):
    """What Python gets for the examples' question."""
    chat = {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
    answer = server.generate(chat=chat, max_new_tokens=24)
    assert len(answer.text) > 24
    return answer


def transcript(answer, cancelled):
    """The client is still connected when it counts the slots, so its cancel and its abort freed them."""
    return (
        f"generate: {answer.text}\nstream: {answer.text}\ncancel: {cancelled}\n"
        "abort: true FINISH_REASON_ABORTED\nfree slots: 65536 of 65536\n"
    )


def test_go(server, answer, tmp_path):
    # Without modules, Go takes gRPC from Debian's packages and needs no network.
    project = shutil.copytree(EXAMPLES / "go", tmp_path / "src/slotline")
    shutil.copytree(ROOT / "proto", tmp_path / "proto")
    run("buf", "generate", cwd=project)
    env = {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:/usr/share/gocode", "CGO_ENABLED": "0"}
    output = run("go", "run", ".", "-target", server.target, cwd=project, env=env)
    assert output == transcript(answer, "Canceled")


def test_node(server, answer):
    assert run("node", EXAMPLES / "node/client.mjs", server.target) == transcript(answer, "CANCELLED")


def test_grpcurl(server, answer):
    find("grpcurl")
    _, *sections = re.split(r"^# (\w+)\n", run("sh", EXAMPLES / "grpcurl.sh", server.target), flags=re.M)
    printed = {
        name: [json.loads(message) for message in re.findall(r"^\{$.*?^\}$", text, re.M | re.S)]
        for name, text in zip(sections[::2], sections[1::2], strict=True)
    }
    assert [message["text"] for message in printed["generate"]] == [answer.text]
    assert "".join(message.get("text", "") for message in printed["stream"]) == answer.text
    assert ["finish_reason" in message for message in printed["cancel"]] == [False]
    assert printed["abort"][0]["aborted"] is True
    assert printed["abort"][-1]["finish_reason"] == "FINISH_REASON_ABORTED"
    assert printed["health"][0]["load"]["free_kv_slots"] == 65536


def test_buf_generates_stubs(tmp_path):
    run("buf", "generate", "--output", tmp_path, cwd=ROOT)
    for path, declaration in {
        "go/slotline/v1/inference.pb.go": "type GenerateRequest struct",
        "go/slotline/v1/tokenizer_grpc.pb.go": "func NewTokenizerServiceClient",
        "java/slotline/v1/GenerateRequest.java": "class GenerateRequest",
        "java/slotline/v1/InferenceServiceGrpc.java": "class InferenceServiceBlockingStub",
        "cpp/slotline/v1/inference.pb.h": "class GenerateRequest",
        "cpp/slotline/v1/inference.grpc.pb.h": "class InferenceService final",
    }.items():
        assert declaration in (tmp_path / "gen" / path).read_text()

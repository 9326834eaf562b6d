"""The line that each call leaves, and what stays out of logs, spans and metrics."""

import json
import logging
import re
from contextlib import closing

import httpx
from slotline.server.generation import validation
from slotline.server.telemetry.logs import TextFormatter
from slotline.v1 import tokenizer_pb2

from tests.e2e.helpers import ENDLESS, refused
from tests.serving import PATIENCE, joined, serve_process
from tests.telemetry.collector import Collector
from tests.telemetry.conftest import serve_with

SECRET = "swordfish"


def test_one_line_a_call_that_its_caller_cannot_forge(bare_folder, caplog):
    caplog.set_level(logging.INFO, "slotline.calls")
    trace = "4bf92f3577b34da6a3ce929d0e0e4736"
    with serve_with({}, bare_folder, "--kv-slots", 64) as server:
        metadata = [("traceparent", f"00-{trace}-00f067aa0ba902b7-01")]
        list(server.enqueue(request_id='a" code=FORGED', max_new_tokens=2, metadata=metadata, **ENDLESS))
        with refused("INVALID_ARGUMENT"):
            server.generate(request_id="a\n12:00:00 ERROR forged", **ENDLESS)
        server.health()
    lines = [TextFormatter().format(record) for record in caplog.records if record.name == "slotline.calls"]
    start = "INFO call method=slotline.v1.InferenceService/Generate"
    assert [
        re.sub(r"_ms=[\d.]+", "_ms=T", re.sub(r" peer=127\.0\.0\.1:\d+", "", line[9:])) for line in lines
    ] == [
        rf'{start} code=OK trace_id={trace} request_id="a\" code=FORGED" total_ms=T queued_ms=T '
        "first_token_ms=T outcome=length prompt_tokens=3 cached_prompt_tokens=0 generated_tokens=2 "
        "preemptions=0",
        f"{start} code=INVALID_ARGUMENT field=request_id total_ms=T",
    ]


def test_a_fault_in_the_server_is_internal_and_its_message_forges_no_line(traced, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("a\n12:00:00 ERROR forged")

    monkeypatch.setattr(validation, "check_query", broken)
    with refused("INTERNAL", "its log has the cause"):
        traced.generate(**ENDLESS)
    (record,) = [record for record in caplog.records if record.exc_info]
    record.exc_text = None  # as pytest's own formatter made it
    assert TextFormatter().format(record).endswith("\n  12:00:00 ERROR forged")


def test_json_logs_and_no_prompt_or_output_anywhere(tiny_folder, tmp_path):
    template = tmp_path / "template"
    template.write_text(
        "{{ raise_exception(messages[0].content) if fail is defined else messages[0].content }}"
    )
    (tmp_path / "keys").write_text(f"key-{SECRET}\n")
    key = ("authorization", f"Bearer key-{SECRET}")
    flags = ("--log-format", "json", "--http", "127.0.0.1:0", "--kv-slots", 256, "--device", "cpu")
    flags += ("--chat-template", template, "--api-key-file", tmp_path / "keys")
    with (
        closing(Collector("grpc")) as collector,
        serve_process(tiny_folder, *flags, env=collector.env) as server,
    ):
        message = {"role": "user", "content": SECRET}
        private = {"cache_salt": SECRET, "stopping": {"strings": [SECRET]}, "max_new_tokens": 8}
        headers = [key, ("traceparent", f"00-{'1' * 32}-{'2' * 16}-01"), ("tracestate", SECRET)]
        answers = [
            joined(server.enqueue(request_id="one", prompt=SECRET, metadata=[key], **private)),
            joined(server.enqueue(chat={"messages": [message]}, metadata=headers, **private)),
        ]
        with refused("INVALID_ARGUMENT", SECRET):
            next(
                server.enqueue(
                    chat={"messages": [message], "template_arguments": {"fail": 1}}, metadata=[key]
                )
            )
        with refused("NOT_FOUND", SECRET):
            next(server.enqueue(prompt=SECRET, model=SECRET, metadata=[key]))
        with refused("UNAUTHENTICATED"):
            next(server.enqueue(prompt=SECRET, metadata=[("authorization", f"Bearer {SECRET}")]))
        server.tokenizer.Tokenize(tokenizer_pb2.TokenizeRequest(prompt=SECRET), metadata=[key])
        with httpx.Client(base_url=f"http://{server.http}", headers=[key], timeout=PATIENCE) as web:
            assert web.post("/v1/completions", json={"prompt": SECRET, "max_tokens": 2}).status_code == 200
            assert web.post("/v1/completions", json={"prompt": "a", "max_tokens": SECRET}).status_code == 400
            scraped = web.get("/metrics").text
        root, _ = collector.tree("one")
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0

        entries = [json.loads(line) for line in server.log.splitlines()]
        calls = [entry for entry in entries if entry["message"] == "call"]
        assert len(calls) == 8
        assert (calls[0]["request_id"], calls[0]["trace_id"]) == ("one", root.trace_id.hex())
        assert "gen_ai_server" in scraped
        assert collector.metrics
        everything = server.log + scraped + str(collector.traces) + str(collector.metrics)
    for text in (SECRET, *(answer.text for answer in answers)):
        assert len(text) > 8
        assert text not in everything
        assert json.dumps(text)[1:-1] not in everything

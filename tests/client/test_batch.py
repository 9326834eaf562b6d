"""`slotline batch`, against a scripted HTTP server. tests/rest/test_batch.py has a real one."""

import fcntl
import json
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from slotline.client._batch.requests import Requests
from slotline.client._batch.results import open_results
from slotline.server.cli import app
from typer.testing import CliRunner

from tests.serving import PATIENCE, wait_until

SAMPLES = Path(__file__).parent / "samples"


class Echo(BaseHTTPRequestHandler):
    """Answers a body with itself, once the statuses in the server's `script` have been used up."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.answer(200, {"data": [{"id": "m"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append(body)
        self.server.key = self.headers["authorization"]
        status = self.server.script.pop(0) if self.server.script else 200
        if status == "silence":
            self.rfile.read()  # until the client gives up
        if isinstance(status, str):
            self.close_connection = True
        else:
            self.answer(status, body)

    def answer(self, status, body):
        content = json.dumps(body).encode()
        self.send_response_only(status)
        self.send_header("content-length", str(len(content)))
        if status == 429:
            self.send_header("retry-after", "1")
        self.end_headers()
        self.wfile.write(content)

    def handle(self):
        with suppress(ConnectionError, ValueError):  # a killed client, and its half of a body
            super().handle()


@pytest.fixture
def echo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("slotline.client._batch.sender._LONGEST_PAUSE_SECONDS", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.seen, server.script = [], []
        server.arguments = [
            "batch",
            "in",
            "--output",
            "out",
            "--url",
            f"http://127.0.0.1:{server.server_port}",
        ]
        server.run = lambda *flags: CliRunner().invoke(
            app, [*server.arguments, *flags], catch_exceptions=False
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def line(number, **fields):
    request = {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions"}
    return json.dumps(request | {"body": {"prompt": f"é\u2028{number}"}} | fields, ensure_ascii=False)


def write(*lines, **options):
    Path("in").write_text("\n".join(lines), **{"encoding": "utf-8"} | options)


def results():
    return [json.loads(text) for text in Path("out").read_text().splitlines()]


def assert_each_has_its_own_answer(count):
    answers = [(result["custom_id"], result["response"]["body"]["prompt"]) for result in results()]
    assert Counter(answers) == Counter((f"r{number}", f"é\u2028{number}") for number in range(count))


def test_a_batch_that_is_killed_three_times_has_each_line_once(echo):
    count, output = 400, Path("out")
    write(*map(line, range(count)))
    command = [sys.executable, "-m", "slotline.server", *echo.arguments, "--concurrency", "4"]
    for lines in (30, 70, 110):
        echo.script = [200] * 120 + ["silence"] * 4  # so that no run can finish before it is killed
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda n=lines: output.exists() and output.read_bytes().count(b"\n") >= n)
            finally:
                process.kill()
    echo.script = []
    subprocess.run(command, check=True, timeout=PATIENCE)
    assert_each_has_its_own_answer(count)
    assert len(echo.seen) <= count + 3 * 4


def test_an_output_cut_at_any_byte_is_resumed(echo):
    write(line(0), line(1))
    echo.run()
    whole = Path("out").read_bytes()
    for size in range(len(whole)):
        Path("out").write_bytes(whole[:size])
        with closing(Requests()) as requests:
            requests.read(Path("in"))
            with open_results(Path("out"), requests):
                kept = whole[: size + 1].count(b"\n")  # A line that lacks only its line break is whole.
                assert len(list(requests.unanswered())) == 2 - kept
        assert Path("out").read_bytes() == b"".join(whole.splitlines(True)[:kept])
    Path("out").write_bytes(whole[:-9])
    assert echo.run().exit_code == 0
    assert_each_has_its_own_answer(2)


def test_the_stored_sample_is_still_understood(echo):
    """Version 0.2.0 wrote it. Never write it anew: users keep such files, and resume them after upgrading."""
    Path("in").write_bytes((SAMPLES / "requests.jsonl").read_bytes() + line(0).encode())
    Path("out").write_bytes(stored := (SAMPLES / "results.jsonl").read_bytes())
    assert "4 of 4 requests, and 1 of those failed" in echo.run().stderr
    assert len(echo.seen) == 1 and Path("out").read_bytes().startswith(stored)
    old, *_, new = results()
    assert (list(new), list(new["response"])) == (list(old), list(old["response"]))


@pytest.mark.parametrize(
    "options", [{"encoding": "utf-8-sig"}, {"newline": "\r\n"}, {"newline": "\r"}], ids=str
)
def test_files_as_people_save_them(echo, options):
    write("", line(0) + " ", "\t", "\ufeff" + line(1), "", "", **options)
    assert echo.run("--api-key", "k", "--url", echo.arguments[-1] + "/v1/").exit_code == 0
    assert_each_has_its_own_answer(2)
    assert echo.key == "Bearer k"


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (line(0), "custom_id 'r0' is also on line 1"),
        (line(1)[:-1], "it is not JSON"),
        (f"[{line(1)}]", "it is not a JSON object"),
        (line(1, custom_id=1), "it needs a custom_id"),
        (line(1, method="GET"), "its method must be POST"),
        (line(1, url="//127.0.0.1/v1/completions"), "it needs a url"),
        (line(1, body="a"), "it needs a body"),
        (line(1, body={"stream": True}), "its body has stream"),
        (line(1, body={"top_p": float("nan")}), "Out of range float"),
    ],
)
def test_the_whole_input_is_checked_first(echo, bad, complaint):
    write(line(0), "", bad, "?")
    result = echo.run()
    assert f"in, line 3: {complaint}" in result.stderr and "in, line 4: " in result.stderr
    assert (result.exit_code, echo.seen, Path("out").exists()) == (1, [], False)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(echo, encoding):
    write(line(0), encoding=encoding, errors="ignore")
    assert "line 1: it is not UTF-8" in echo.run().stderr


def test_what_is_not_its_own_output_is_left_alone(echo):
    write(line(0))
    echo.run()
    ours = Path("out").read_text()
    for content, complaint in [
        ("notes", "is not a result"),
        (line(0), "is not a result"),
        ('{"id": "batch_req_other', "is not a result"),
        (ours + "notes", "is not a result"),
        (ours[:60] + "\n" + ours, "is not a result"),
        (ours + ours, "repeats an earlier line"),
    ]:
        Path("out").write_text(content)
        result = echo.run()
        assert complaint in result.stderr
        assert (result.exit_code, Path("out").read_text()) == (1, content)
    Path("out").write_text(ours)
    write(line(0, body={"prompt": "another"}))
    assert "has changed since" in echo.run().stderr
    assert len(echo.seen) == 1


def test_two_runs_never_share_an_output(echo):
    write(line(0))
    with Path("out").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another `slotline batch` is writing" in echo.run().stderr


@pytest.mark.parametrize(
    ("script", "status"),
    [([429, 429, 429, 429, 503, "hang up", 200], 200), ([500, 200], 200), ([500] * 3, 500), ([400], 400)],
)
def test_retries(echo, script, status):
    write(line(0))
    echo.script = list(script)
    assert echo.run().exit_code == (status != 200)
    assert [result["response"]["status_code"] for result in results()] == [status]
    assert len(echo.seen) == len(script)


def test_a_request_that_always_times_out_gets_an_error_line(echo):
    write(line(0))
    echo.script = ["silence"] * 3
    assert echo.run("--timeout", "0.2").exit_code == 1
    assert [(result["response"], result["error"]["code"]) for result in results()] == [
        (None, "request_timeout")
    ]


@pytest.mark.parametrize(("status", "complaint"), [(401, "check --api-key"), (503, "cannot reach")])
def test_a_failure_that_is_not_the_requests_is_not_stored(echo, status, complaint):
    write(line(0), line(1))
    echo.script = [200, status]
    result = echo.run("--wait", "0", "--concurrency", "1")
    assert (result.exit_code, len(results())) == (1, 1) and complaint in result.stderr
    assert echo.run().exit_code == 0
    assert_each_has_its_own_answer(2)


def test_a_file_for_another_model_sends_nothing(echo):
    write(line(0, body={"model": "gpt"}))
    assert "name the model 'gpt', but the server has m" in echo.run().stderr
    assert echo.seen == []

"""The HTTP port through a server's life, and behind keys and TLS."""

import socket
import ssl
import threading

import httpx
import openai
import pytest
from slotline.server.app import loading
from slotline.server.errors import StartupError
from slotline.server.generation import call
from slotline.server.generation.generator import State

from tests import folders
from tests.certificates import Authority
from tests.e2e.helpers import Steps
from tests.rest.helpers import ENDLESS, HELLO, MODEL, read_error, read_events, serve_http
from tests.serving import PATIENCE, serve, wait_until

TEXT = "/v1/completions"
SMALL = ("--kv-slots", 8192)


def probes(web):
    return [web.http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")]


def test_loading_serving_and_draining(small_folder, monkeypatch):
    go, load = threading.Event(), loading._load
    monkeypatch.setattr(loading, "_load", lambda *given: go.wait(PATIENCE) and load(*given))
    with serve_http(small_folder, *SMALL, "--drain-seconds", PATIENCE, wait=False) as web:
        assert probes(web) == [200, 503, 200]
        assert "loading" in web.refusal(TEXT, 503, prompt="a")["message"]
        assert read_error(web.http.get("/v1/models"), 503)
        go.set()
        wait_until(lambda: probes(web) == [200, 200, 200])

        body = {"prompt": "a", "max_tokens": 5, "ignore_eos": True, "stream": True}
        with Steps(web.grpc) as steps:
            steps.hold_at(2)
            with web.http.stream("POST", TEXT, json=body) as live:
                web.grpc.stop()
                wait_until(lambda: probes(web) == [200, 503, 200])
                late = web.http.post(TEXT, json=body)
                assert (
                    "draining" in read_error(late, 503)["message"] and late.headers["connection"] == "close"
                )
                steps.resume()
                live.read()
        *_, last, done = read_events(live)
        assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
        web.grpc.finished.result(PATIENCE)
        with pytest.raises(ConnectionRefusedError):
            web.connect()


def test_a_hurried_stop_tells_live_streams_and_waits_for_no_silent_caller(small_folder, caplog):
    with serve_http(small_folder, *SMALL) as web, Steps(web.grpc) as steps, web.connect() as silent:
        silent.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
        steps.hold_at(2)
        with web.http.stream("POST", TEXT, json={"prompt": "a", "stream": True, **ENDLESS}) as live:
            web.grpc.stop()
            web.grpc.stop()
            live.read()
        assert read_events(live)[-1]["error"]["code"] == "unavailable"
        steps.resume()
        web.grpc.finished.result(PATIENCE)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_full_queue_refuses_a_whole_request_and_says_when_to_return(small_folder):
    with serve_http(small_folder, *SMALL, "--max-waiting", 2) as web:
        with Steps(web.grpc) as steps:
            steps.hold_at(1)
            running = web.grpc.enqueue(prompt="a", max_new_tokens=1)
            steps.wait_until_held()
            waiting = web.grpc.enqueue(prompt="b", max_new_tokens=1)
            response = web.http.post(TEXT, json={"prompt": "a", "n": 2, "stream": True, **ENDLESS})
        assert next(running).token_ids and next(waiting).token_ids
        assert read_error(response, 429)["type"] == "rate_limit_error"
        assert response.headers["retry-after"] == "1" and 0 < int(response.headers["retry-after-ms"]) <= 1000
        metric = 'outcome="resource_exhausted"'
        wait_until(lambda: metric in web.http.get("/metrics").text, metric)
        web.grpc.wait_until_idle()


def test_a_reader_that_stalls_loses_its_slots_and_is_told_why(small_folder, monkeypatch):
    monkeypatch.setattr(call, "STREAM_BUFFER", 2200)
    body = {"prompt": "a", "n": 64, "logprobs": 20, "stream": True, "max_tokens": 1000, "ignore_eos": True}
    with (
        serve_http(small_folder, "--kv-slots", 65536) as web,
        web.http.stream("POST", TEXT, json=body) as live,
    ):
        assert web.post(TEXT, prompt="b", max_tokens=2)
        web.grpc.wait_until_idle()
        live.read()
    assert "read faster" in read_events(live)[-1]["error"]["message"]


def test_keys_and_mutual_tls(small_folder, tmp_path):
    authority = Authority(tmp_path, "authority")
    cert, key = authority.issue("server")
    (tmp_path / "keys").write_text("right\n")
    flags = ("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.file)
    flags += ("--api-key-file", tmp_path / "keys", "--served-name", MODEL, "--http", "127.0.0.1:0")
    with serve(small_folder, "--device", "cpu", *SMALL, *flags) as server:
        url, context = f"https://{server.http}", ssl.create_default_context(cafile=authority.file)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/healthz", verify=context, trust_env=False)
        context.load_cert_chain(*authority.issue("client"))

        with httpx.Client(base_url=url, verify=context, timeout=PATIENCE, trust_env=False) as http:
            assert {http.get(path).status_code for path in ("/healthz", "/readyz", "/metrics")} == {200}
            generating = (TEXT, "/v1/chat/completions", "/generate", "/generate_stream")
            for response in (*map(http.post, generating), http.get("/v1/models"), http.get("/v1/models/a")):
                assert read_error(response, 401)["code"] == "invalid_api_key"
                assert response.headers["www-authenticate"] == "Bearer"
            right = {"authorization": "Bearer right"}
            assert http.post(TEXT, json={"prompt": "a"}, headers=right).status_code == 200

        transport = openai.DefaultHttpxClient(verify=context, trust_env=False)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="right", http_client=transport) as client:
            assert [card.id for card in client.models.list()] == [MODEL]
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()


def test_a_taken_or_malformed_address_stops_the_start(small_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address, cause in ((f"127.0.0.1:{taken.getsockname()[1]}", "in use"), ("8000", "HOST:PORT")):
            with pytest.raises(StartupError, match=cause), serve(small_folder, "--http", address):
                pass


def test_a_failed_server_is_neither_alive_nor_ready(web, monkeypatch):
    monkeypatch.setattr(web.grpc.server.generator, "state", State.FAILED)  # A real one would exit at once.
    assert probes(web) == [503, 503, 200]


def test_a_model_with_no_tokenizer_takes_ids_and_nothing_that_needs_text(tmp_path):
    with serve_http(folders.save_llama(tmp_path, vocab_size=256), *SMALL) as web:
        assert web.post(TEXT, prompt=[5, 6], max_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
        for path, body in (
            (TEXT, {"prompt": [5], "echo": True, "stream": True}),
            ("/v1/chat/completions", {"messages": HELLO}),
            ("/generate_stream", {"inputs": [5]}),
        ):
            assert web.refusal(path, **body)["code"] == "failed_precondition"

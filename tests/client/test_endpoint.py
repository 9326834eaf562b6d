"""What the clients put on the wire."""

import asyncio
import shutil
import subprocess

import grpc
import pytest
from opentelemetry import trace
from slotline.client import AsyncClient, Client

from .scripted import serve_scripted, until_cancelled


def test_calls_carry_the_id_the_key_and_the_trace(scripted):
    async def generate():
        async with AsyncClient(scripted.target, api_key="secret") as client:
            await client.generate("a", request_id="job-1")

    span = trace.NonRecordingSpan(trace.SpanContext(0xAB, 0xCD, False, trace.TraceFlags(1)))
    with trace.use_span(span), Client(scripted.target, api_key="secret") as client:
        client.generate("a", request_id="job-1")
        with client.stream("a", request_id="job-1") as stream:
            list(stream)
        client.abort("job-1")
        asyncio.run(generate())

    sent = [(m["slotline-request-id"], m["authorization"], m["traceparent"]) for m in scripted.metadata]
    assert sent == [("job-1", "Bearer secret", f"00-{0xAB:032x}-{0xCD:016x}-01")] * 4


def test_an_answer_may_pass_4_mib(scripted):
    with Client(scripted.target) as client:
        assert len(client.generate("a", max_new_tokens=5 << 20).text) == 5 << 20


def test_a_silent_server_meets_the_deadline(scripted):
    scripted.answer = lambda request, context: until_cancelled(context) or []
    with (
        Client(scripted.target) as client,
        pytest.raises(grpc.RpcError) as caught,
        client.stream("a", timeout=0.05) as stream,
    ):
        list(stream)
    assert caught.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_borrowed_channel_stays_open(scripted):
    with grpc.insecure_channel(scripted.target) as channel:
        Client(channel=channel).close()
        assert Client(channel=channel).health().model.name == "scripted"


def test_tls_is_never_asked_for_in_vain(scripted):
    with grpc.insecure_channel(scripted.target) as channel, pytest.raises(ValueError, match="own channel"):
        Client(channel=channel, tls=True, api_key="secret")


def self_signed(folder, name):
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = (
        f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make certificates")
@pytest.mark.parametrize("mutual", [False, True])
def test_tls(tmp_path, slotline, mutual):
    (ca, server_key), (cert, key) = self_signed(tmp_path, "server"), self_signed(tmp_path, "client")
    identity = [(server_key.read_bytes(), ca.read_bytes())]
    credentials = grpc.ssl_server_credentials(identity, cert.read_bytes() if mutual else None, mutual)

    with serve_scripted(credentials) as server:
        assert slotline(server, "health").exit_code == 1
        assert slotline(server, "health", "--tls").exit_code == 1  # no public authority signed it
        assert slotline(server, "health", "--tls-ca", ca).exit_code == (1 if mutual else 0)
        flags = ["--tls-ca", ca, "--tls-client-cert", cert, "--tls-client-key", key]
        assert slotline(server, "bench", "single", "--max-new-tokens", 2, *flags).exit_code == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"api_key": "secret\n"}, "no line break"),
        ({"tls_client_cert": __file__}, "both"),
        ({"tls_ca": __file__}, "not in PEM format"),
    ],
)
def test_bad_credentials_are_refused_at_once(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Client(**options)

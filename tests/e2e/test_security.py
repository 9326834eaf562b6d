"""TLS, mutual TLS and bearer keys, with the real client."""

import codecs
import ssl

import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from slotline.client import Client
from slotline.server.app.settings import Settings
from slotline.server.errors import CallError, StartupError
from slotline.server.security import Caller, KeyFile, Security
from slotline.v1 import inference_pb2 as pb

from tests.certificates import Authority
from tests.e2e.helpers import ENDLESS, refused
from tests.serving import PATIENCE, serve

SMALL = ("--device", "cpu", "--kv-slots", 64)


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path, "authority")


def generate(server, **options):
    with Client(server.target, **options) as client:
        return client.generate([5, 6], max_new_tokens=1, timeout=PATIENCE).token_ids


def test_the_default_is_loopback_with_no_http():
    assert (Settings().listen, Settings().http) == ("127.0.0.1:50051", None)


def test_tls(bare_folder, authority, tmp_path):
    cert, key = authority.issue("server")
    with serve(bare_folder, *SMALL, "--tls-cert", cert, "--tls-key", key) as server:
        assert generate(server, tls_ca=authority.file)
        for options in ({}, {"tls_ca": Authority(tmp_path, "stranger").file}):
            with refused("UNAVAILABLE"):
                generate(server, **options)


def test_mutual_tls_on_both_ports_from_files_saved_on_windows(bare_folder, authority, tmp_path):
    def on_windows(file):
        saved = file.with_name(f"windows-{file.name}")
        saved.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
        return saved

    flags = ["--http", "127.0.0.1:0"]
    files = (*authority.issue("server"), authority.file)
    for flag, file in zip(("--tls-cert", "--tls-key", "--tls-client-ca"), files, strict=True):
        flags += [flag, on_windows(file)]

    def probe(identity):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(authority.file)
        if identity[0]:
            context.load_cert_chain(*identity)
        return httpx.get(f"https://{server.http}/readyz", verify=context, timeout=PATIENCE).status_code

    def call(identity):
        ca, cert, key = (file and on_windows(file) for file in (authority.file, *identity))
        return generate(server, tls_ca=ca, tls_client_cert=cert, tls_client_key=key)

    with serve(bare_folder, *SMALL, *flags) as server:
        friend = authority.issue("friend")
        assert call(friend)
        assert probe(friend) == 200
        for identity in ((None, None), Authority(tmp_path, "other").issue("stranger")):
            with refused("UNAVAILABLE"):
                call(identity)
            with pytest.raises(httpx.TransportError):
                probe(identity)


def test_unusable_tls_files_are_named(bare_folder, authority, tmp_path):
    cert, key = authority.issue("server")
    (tmp_path / "der").write_bytes(ssl.PEM_cert_to_DER_cert(cert.read_text()))
    for files, phrase in [
        ((tmp_path / "absent", key), "Cannot read --tls-cert .*absent: No such file"),
        ((tmp_path / "der", key), "--tls-cert .*der is not in PEM format"),
        ((cert, authority.issue("other")[1]), "its own private key"),
        ((key, cert), "its own private key"),
        (authority.issue("locked", b"passphrase"), "no passphrase"),
        ((cert, key, key), "--tls-client-ca .* holds no certificate"),
    ]:
        flags = [f"--tls-{n}={file}" for n, file in zip(("cert", "key", "client-ca"), files, strict=False)]
        with pytest.raises(StartupError, match=phrase), serve(bare_folder, *flags):
            pass


def test_keys_guard_everything_but_health(tiny_folder, tmp_path):
    (tmp_path / "keys").write_bytes(codecs.BOM_UTF8 + b"first\r\n#retired\r\n\r\n  second \r\n\r\n")
    with serve(tiny_folder, *SMALL, "--api-key-file", tmp_path / "keys") as server:
        assert generate(server, api_key="first") == generate(server, api_key="second")
        for key in (None, "firs", "first1", "FIRST", "#retired", " "):
            with refused("UNAUTHENTICATED", "Bearer KEY"):
                generate(server, api_key=key)
        with Client(server.target) as stranger, Client(server.target, api_key="first") as friend:
            for method, argument in (("abort", "job"), ("tokenize", "Hello"), ("detokenize", [5])):
                getattr(friend, method)(argument)
                with refused("UNAUTHENTICATED"):
                    getattr(stranger, method)(argument)
        with refused("UNAUTHENTICATED"):
            list(server.stream(**ENDLESS))
        assert server.health().state == pb.SERVER_STATE_SERVING
        assert health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest()).status == 1


def test_the_forms_of_an_authorization_header():
    caller = Caller.named("shop")
    identify = Security(keys={"key": caller}).identify
    for value in ("Bearer key", "bearer  key "):
        assert identify([("authorization", value)]) == caller
    for value in ("", "key", "Bearer", "Bearer ", "Basic key", "Bearer kéy", "Bearer \udcff"):
        with pytest.raises(CallError, match="Bearer KEY"):
            identify([("authorization", value)])


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"\n# none yet\n", "holds no key"),
        ("hunter2\n".encode("utf-16"), "Line 1 .* UTF-8"),
        (b"good\nhunter2 # for the shop\n", "Line 2 .* no spaces"),
        (b"hunter2 nme=shop\n", "Line 1 .*name=NAME"),
        (b"hunter2 name=\n", "Line 1 .*name=NAME"),
        (b" name=hunter2\n", "Line 1 .*name=NAME"),  # as a script writes it when the key's variable is unset
        (b"hunter2 name=shop\nhunter2\n", "Line 2 .* another name"),
        (b"hunter2 max-running=1\nhunter2 max-running=2\n", "Line 2 .* other limits"),
        (b"hunter2 max-running=0\n", "Line 1 .* at least 1"),
        (b"hunter2 max-priority=high\n", "Line 1 .*max-priority=N"),
        (b"hunter2 name=a name=b\n", "Line 1 .* each option once"),
        (b" max-priority=0 name=hunter2\n", "Line 1 "),
    ],
)
def test_a_bad_key_file_is_refused_without_quoting_it(tmp_path, content, phrase):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(StartupError, match=phrase) as caught:
        KeyFile(tmp_path / "keys")
    assert "hunter2" not in str(caught.value).replace(str(tmp_path), "")

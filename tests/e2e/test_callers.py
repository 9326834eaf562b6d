"""What one caller can learn of another, or do to it: nothing. And which web pages may call."""

import codecs
import json
from contextlib import contextmanager
from unittest import mock

import httpx
import pytest
from slotline.server.text.constraints.trial import Trials
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS, Steps, random_ids, refused
from tests.serving import PATIENCE, joined, serve, settings_from

PAGE, STRANGER = "https://app.example", "https://other.example"
# The pool holds two calls that fill the context. Otherwise the second would wait for the first to end.
FLAGS = ("--device", "cpu", "--kv-slots", 20_000, "--http", "127.0.0.1:0")
KEYS = "alice-key\r\nbob-key\r\nshop-1 name=shop\r\nshop-2\tname=shop \r\nlookalike name=alice-key\r\n"


class Visitor:
    """Sends the same headers on both transports."""

    def __init__(self, server, *headers):
        self.server, self.headers = server, headers

    def generate(self, ids, **fields):
        request = pb.GenerateRequest(tokens={"ids": ids}, max_new_tokens=1, **fields)
        return self.server.inference.Generate(request, timeout=PATIENCE, metadata=self.headers)

    @contextmanager
    def endless(self, request_id):
        request = pb.GenerateRequest(request_id=request_id, **ENDLESS)
        stream = self.server.inference.GenerateStream(request, timeout=PATIENCE, metadata=self.headers)
        try:
            stream.initial_metadata()
            yield stream
        finally:
            stream.cancel()

    def abort(self, request_id):
        request = pb.AbortRequest(request_id=request_id)
        return self.server.inference.Abort(request, timeout=PATIENCE, metadata=self.headers)

    def http(self, method, path, *headers, **body):
        url, content = f"http://{self.server.http}{path}", json.dumps(body) if body else None
        headers = [*self.headers, *headers]
        return httpx.request(method, url, content=content, headers=headers, timeout=PATIENCE, trust_env=False)

    def complete(self, ids, *headers, **fields):
        return self.http("POST", "/v1/completions", *headers, prompt=ids, max_tokens=1, **fields)

    def cached(self, transport, ids, salt=""):
        if transport == "grpc":
            return self.generate(ids, cache_salt=salt).usage.cached_prompt_tokens
        return self.complete(ids, cache_salt=salt).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def holder(server, key):
    return Visitor(server, ("authorization", f"Bearer {key}"))


@pytest.fixture(scope="module")
def keyed(bare_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys"
    file.write_bytes(codecs.BOM_UTF8 + KEYS.encode())
    with serve(bare_folder, *FLAGS, "--api-key-file", file, "--cors-origin", PAGE) as server:
        yield server


@pytest.fixture(scope="module")
def meshed(tiny_folder):
    with serve(tiny_folder, *FLAGS, "--caller-header", "X-Team") as server:
        yield server


@pytest.fixture(scope="module")
def keyless(bare_folder):
    origins = ("--cors-origin", "HTTPS://App.example:443/", "--cors-origin", "http://localhost:3000")
    with serve(bare_folder, *FLAGS, *origins) as server:
        yield server


@pytest.fixture(params=["keyed", "meshed"])
def pair(request):
    server = request.getfixturevalue(request.param)
    if request.param == "keyed":
        yield holder(server, "alice-key"), holder(server, "bob-key")
    else:
        yield Visitor(server, ("x-team", "alice")), Visitor(server, ("x-team", "bob"))
    server.wait_until_idle()


@pytest.mark.parametrize("transport", ["grpc", "http"])
def test_a_guess_at_another_callers_prompt_is_not_confirmed(pair, transport):
    alice, bob = pair
    secret = random_ids(40, transport)
    alice.cached(transport, secret)
    assert bob.cached(transport, secret[:21]) == 0
    assert alice.cached(transport, secret[:21]) == 20
    assert alice.cached(transport, secret[:21], salt="apart") == 0


def test_keys_with_one_name_are_one_caller(keyed):
    ids = random_ids(40, "shop")
    holder(keyed, "shop-1").generate(ids)
    assert holder(keyed, "shop-2").cached("http", ids) == 39
    with holder(keyed, "shop-1").endless("job"):
        assert holder(keyed, "shop-2").abort("job").aborted

    holder(keyed, "alice-key").generate(ids)
    assert holder(keyed, "lookalike").cached("grpc", ids) == 0


def test_no_name_and_salt_spell_another_pair(meshed):
    ids = random_ids(8, "salts")
    for glue in ("", ":", "/", " ", '","', '", "', "\\"):
        for name, salt in ((f"a{glue}b", "c"), ("a", f"b{glue}c")):
            assert Visitor(meshed, ("x-team", name)).cached("grpc", ids, salt) == 0


@pytest.mark.parametrize("salt", ["", "start-up", "0", "server"])
def test_no_salt_reaches_the_prompt_that_the_server_started_with(keyless, salt):
    assert Visitor(keyless).cached("grpc", [0, 5, 6], salt) == 0


def test_another_callers_id_may_be_used_over_http(pair):
    alice, bob = pair
    with alice.endless("web"):
        assert bob.complete([5, 6], ("slotline-request-id", "web")).status_code == 200
        assert alice.complete([5, 6], ("slotline-request-id", "web")).status_code == 409
        assert alice.abort("web").aborted


def test_another_callers_id_can_be_neither_aborted_nor_found(pair):
    alice, bob = pair
    with alice.endless("job") as stream:
        next(stream)
        assert (
            bob.abort("job") == bob.abort("no-such-job") == pb.AbortResponse(aborted=False, freed_kv_slots=0)
        )
        assert bob.generate([5, 6], request_id="job").finish_reason == pb.FINISH_REASON_LENGTH
        with bob.endless("job") as bobs:
            assert bob.abort("job").aborted
            assert joined(bobs).finish_reason == pb.FINISH_REASON_ABORTED

        with refused("ALREADY_EXISTS"):
            alice.generate([5, 6], request_id="job")
        assert alice.abort("job").aborted


def test_abort_frees_a_prompt_that_only_another_caller_also_sent(pair):
    alice, bob = pair
    with alice.endless("hers") as hers:
        next(hers)
        with bob.endless("his") as his:
            first = next(his)
            freed = bob.abort("his").freed_kv_slots
            tokens = len(ENDLESS["tokens"]["ids"]) + len(first.token_ids) + len(joined(his).token_ids)
        assert alice.abort("hers").aborted
    assert freed in (tokens - 1, tokens)


def test_a_grammar_is_no_quicker_because_another_caller_sent_it(meshed):
    with mock.patch.object(Trials, "survives", return_value=True) as trial:
        for name, trials in (("alice", 1), ("alice", 1), ("bob", 2)):
            Visitor(meshed, ("x-team", name)).generate([5, 6], constraint={"regex": "secret"})
            assert trial.call_count == trials


def test_a_failed_step_does_not_quote_its_batch(keyed):
    with Steps(keyed) as steps, refused("INTERNAL", "its log has the cause") as caught:
        steps.error = IndexError("token 4242 of another row")
        holder(keyed, "bob-key").generate([5, 6])
    assert "4242" not in caught.value.details()


@pytest.mark.parametrize(
    "names", [(), ("",), ("alice", "bob"), ("a" * 1025,)], ids=["none", "empty", "two", "long"]
)
def test_a_call_that_the_mesh_has_not_named_is_refused(meshed, names):
    visitor = Visitor(meshed, *(("x-team", name) for name in names))
    with refused("UNAUTHENTICATED", "x-team"):
        visitor.generate([5, 6])
    with refused("UNAUTHENTICATED"):
        visitor.abort("job")
    assert visitor.complete([5, 6]).status_code == visitor.http("GET", "/v1/models").status_code == 401
    assert visitor.http("GET", "/readyz").status_code == 200


@pytest.mark.parametrize("origin", [STRANGER, "null", f"{PAGE}.other.example", "http://app.example", ""])
def test_a_web_page_cannot_call_a_server_without_keys(keyless, meshed, origin):
    for server in (keyless, meshed):
        page = Visitor(server, ("origin", origin), ("x-team", "alice"))
        answer = page.complete([5, 6], ("content-type", "text/plain"))
        assert answer.status_code == 403
        assert "--cors-origin" in answer.json()["error"]["message"]
        assert "access-control-allow-origin" not in answer.headers
        assert page.http("GET", "/metrics").status_code == 403


def test_nor_can_it_through_a_grpc_web_proxy(keyless):
    with refused("PERMISSION_DENIED", "--cors-origin"):
        Visitor(keyless, ("origin", STRANGER)).generate([5, 6])


def test_a_sidecars_host_is_served(keyless):
    assert Visitor(keyless).complete([5, 6], ("host", "slotline.default.svc:8000")).status_code == 200


def preflight(server, origin):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-any"}
    return Visitor(server, ("origin", origin)).http("OPTIONS", "/v1/completions", *asks.items())


def test_a_listed_page_may_call_and_read_the_answer(keyless, keyed):
    for server in (keyless, keyed):
        answer = preflight(server, PAGE)
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, PAGE)
        assert answer.headers["access-control-allow-headers"] == "authorization,x-any"
        assert "access-control-allow-origin" not in preflight(server, STRANGER).headers

        page = Visitor(server, ("origin", PAGE), ("authorization", "Bearer bob-key"))
        for answer, status in ((page.complete([5], stream=True), 200), (page.complete([999]), 400)):
            assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, PAGE)
            assert "slotline-request-id" in answer.headers["access-control-expose-headers"]
        assert page.generate([5, 6]).token_ids
    assert Visitor(keyless, ("origin", "http://localhost:3000")).complete([5]).status_code == 200


def test_with_keys_the_key_decides_and_not_the_origin(keyed):
    answer = holder(keyed, "bob-key").complete([5], ("origin", STRANGER))
    assert answer.status_code == 200 and "access-control-allow-origin" not in answer.headers
    assert Visitor(keyed, ("origin", PAGE)).complete([5]).status_code == 401


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (("--caller-header", "x-team", "--api-key-file", "keys"), "give one"),
        (("--caller-header", ""), "header's name"),
        (("--caller-header", "x-team: alice"), "header's name"),
        (("--cors-origin", "app.example"), "https://app.example"),
        (("--cors-origin", "https://app.example/chat"), "no path"),
        (("--cors-origin", "https://*.example"), "wildcard"),
    ],
)
def test_wrong_flags_are_refused(flags, phrase):
    with pytest.raises(Exception, match=phrase):
        settings_from("model", *flags)

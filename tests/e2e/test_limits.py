"""What one caller can cost the others. Every server here runs under a cap on its memory."""

import json
import re
import resource
import socket
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2
from slotline.v1 import inference_pb2 as pb
from slotline.v1 import tokenizer_pb2

from tests import rough
from tests.e2e.helpers import refused
from tests.rough import HEALTHZ, TEXT
from tests.serving import PATIENCE, Connection, joined, wait_until
from tests.soak import model
from tests.watched import AUTHORIZED, serve_watched

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc and glibc's statistics")

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
READING = [rough.GENERATE, rough.CHECK, rough.WATCH, rough.REFLECT]
_FLAGS = ("--device", "cpu", "--kv-slots", 16384, "--max-running", 8, "--max-waiting", 16)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model.save(tmp_path_factory.mktemp("limits"), context=8192)


@contextmanager
def capped(folder, *flags, **options):
    with serve_watched(folder, *_FLAGS, *flags, env={"OMP_NUM_THREADS": "1"}, **options) as server:
        server.cap_memory(1000)
        yield server
        assert not re.search("ERROR|Traceback", server.log), server.log[-3000:]


def settled(server):
    yield server
    server.wait_until_idle()
    wait_until(lambda: server.memory().counted_bytes == 0, "the ledger to be empty")
    status, answer = rough.post(server, TEXT, **SHORT)
    assert status == 200
    server.wait_for_log(
        answer["id"].removeprefix("cmpl-")
    )  # or the next test could take this line for its own


@pytest.fixture(scope="module")
def _server(folder):
    with capped(folder, files=1024) as server:
        yield server


@pytest.fixture(scope="module")
def _strict(folder):
    limits = {"ARRIVAL_SECONDS": 2, "UNREAD_SECONDS": 2, "LOGPROBS": 50_000, "REQUESTS_BYTES": 64 << 20}
    with capped(folder, limits=limits) as server:
        yield server


@pytest.fixture
def server(_server):
    """With the real limits, at `ulimit -n 1024`."""
    yield from settled(_server)


@pytest.fixture
def strict(_strict):
    """With limits that are quicker to reach."""
    yield from settled(_strict)


def logged(server, since, pattern):
    return wait_until(lambda: re.findall(pattern, server.log[since:]), pattern)


# Check before you spend.


@pytest.mark.parametrize(
    ("start", "filler", "count"),
    [
        (HEALTHZ + b"X: ", b"a", 100_000_000),
        (HEALTHZ, b"X: a\r\n", 8_000_000),
        (b"GET /", b"a", 100_000_000),
        (rough.head(TEXT, None) + b"0\r\nX: ", b"a", 100_000_000),
    ],
    ids=["one header", "many headers", "path", "trailer"],
)
def test_huge_headers_are_cut_off(server, start, filler, count):
    with server.peak() as peak:
        assert rough.exchange(server, start + filler * count + b"\r\n\r\n")[0] in (431, None)
    assert peak.mib < 20


def test_headers_just_over_the_limit_are_told_so_and_those_under_it_pass(server):
    since = len(server.log)
    status, body = rough.exchange(server, HEALTHZ + b"X: " + b"a" * 65536 + b"\r\n\r\n")
    assert status == 431 and "65536 bytes" in json.loads(body)["error"]["message"]
    logged(server, since, "http_status=431")
    assert rough.exchange(server, HEALTHZ + b"X: " + b"a" * 60000 + b"\r\n\r\n")[0] == 200


@pytest.mark.parametrize(
    ("metadata", "code", "phrase"),
    [((), "UNAUTHENTICATED", "Bearer"), (AUTHORIZED, "INVALID_ARGUMENT", "over 100000 fields")],
    ids=["keyless", "with a key"],
)
def test_eight_million_empty_messages_are_never_parsed(server, metadata, code, phrase):
    assert len(pb.GenerateRequest.FromString(rough.empty_messages(200)).chat.messages) == 200
    with server.peak() as peak:
        for call in rough.compressed(server, rough.empty_messages(8_000_000), metadata, count=4):
            with refused(code, phrase):
                call.result()
    assert peak.mib < (60 if metadata else 20)  # Parsed, one takes 640.


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
@pytest.mark.parametrize("size", [1000, 100_000, 1_000_000])
def test_a_compressed_request_gets_the_same_answer(server, compression, size):
    request = tokenizer_pb2.TokenizeRequest(prompt=rough.MEGABYTE[:size])
    plain, packed = (
        server.tokenizer.Tokenize(request, PATIENCE, AUTHORIZED, compression=way)
        for way in (None, compression)
    )
    assert plain.token_ids and packed == plain


def test_the_size_of_a_compressed_request_is_that_of_its_content(server):
    data = pb.GenerateRequest(prompt="a" * 200_000_000).SerializeToString()
    with server.peak() as peak, refused("RESOURCE_EXHAUSTED", "16777216 bytes once decompressed"):
        rough.compressed(server, data, AUTHORIZED, count=1)[0].result()
    assert peak.mib < 20


def test_the_standard_services_refuse_large_and_broken_requests(server):
    def check(name):
        data = health_pb2.HealthCheckRequest(service=name).SerializeToString()
        return rough.compressed(server, data, (), count=1, method=rough.CHECK)[0]

    assert check("a" * 1000).code().name == "NOT_FOUND"
    with server.peak() as peak:
        assert "over the limit of 65536 bytes" in check("a" * 16_000_000).details()
    assert peak.mib < 10
    with refused("INVALID_ARGUMENT", "not a HealthCheckRequest"):
        server.channel.unary_unary(rough.CHECK)(b"\xff", PATIENCE)
    reflect = server.channel.stream_stream(rough.REFLECT)
    with refused("INVALID_ARGUMENT", "not a ServerReflectionRequest"):
        list(reflect(iter([b"\xff"]), PATIENCE))


@pytest.mark.parametrize("size", [10, 100_000])
@pytest.mark.parametrize("filler", [b"\xff", b"\x0a\xff\xff\xff\x7f", b"\x0b", b"\x1f\x8b"])
def test_bytes_that_are_no_request(server, filler, size):
    with refused("INVALID_ARGUMENT"):
        server.channel.unary_unary(rough.GENERATE)(filler * size, PATIENCE, AUTHORIZED)


def test_a_call_with_no_message_and_one_with_too_many_numbers(server):
    for method in (rough.GENERATE, rough.CHECK, rough.WATCH):
        with refused("INVALID_ARGUMENT", "no request"):
            server.channel.stream_unary(method)(iter(()), PATIENCE, AUTHORIZED)
    with refused("INVALID_ARGUMENT", "4194304 numbers"):
        rough.submit(server, tokens={"ids": [1] * 4_200_000}).result()


@pytest.mark.parametrize("method", READING)
def test_a_request_that_is_cancelled_as_it_arrives_is_freed(server, method):
    before, data = server.memory().live_mib, pb.GenerateRequest(prompt="a" * 15_000_000).SerializeToString()
    for _ in range(3):
        rough.cancel_once_sent(server, method, data, count=8)
    wait_until(lambda: server.memory().live_mib - before < 10, "the requests to be freed")


def test_the_memory_of_refused_prompts_returns_without_a_collection(server):
    before, text = server.memory().live_mib, "a" * 8_000_000
    for _ in range(10):
        with refused("INVALID_ARGUMENT", "8000000 bytes"):
            rough.submit(server, prompt=text).result()
        with refused("INVALID_ARGUMENT", "8000000 bytes"):
            rough.submit(server, chat={"messages": [{"role": "user", "content": text}]}).result()
        assert rough.post(server, TEXT, prompt=text)[0] == 400
        assert rough.post(server, TEXT, prompt=["a", text])[0] == 400
        assert rough.post(server, TEXT, prompt=text, n="many")[0] == 400
    assert server.memory().uncollected_mib - before < 24


@pytest.mark.parametrize(
    ("depth", "phrase"), [(180, "nested over 64 deep"), (50, "depths add up"), (8, "bytes once rendered")]
)
def test_a_tool_that_a_template_would_inflate(server, depth, phrase):
    with server.peak() as peak, refused("INVALID_ARGUMENT", phrase):
        rough.submit(server, chat={"messages": HELLO, "tools": [rough.deep_tool(depth)]}).result()
    assert peak.mib < 100


def test_choices_share_the_work_on_their_prompt(server):
    def cost(n):
        before = server.cpu_seconds()
        status, answer = rough.post(
            server, TEXT, prompt=rough.MEGABYTE, n=n, max_tokens=1, truncate_prompt_tokens=8
        )
        assert (status, len(answer["choices"])) == (200, n)
        return server.cpu_seconds() - before

    assert cost(16) < 4 * cost(1)


def test_a_small_input_does_not_queue_behind_large_ones(server):
    large = rough.tokenize(server, rough.MEGABYTE, 50)
    wait_until(lambda: any(call.done() for call in large))
    assert rough.submit(server, chat={"messages": HELLO}, max_new_tokens=1).result().token_ids
    assert sum(call.done() for call in large) < 10
    assert all(len(call.result().token_ids) == len(rough.MEGABYTE) for call in large if call.done())
    for call in large:
        call.cancel()


def test_more_prompts_than_the_queue_holds_are_served_when_it_is_empty(server):
    prompts = [[5 + index] * 600 for index in range(32)]  # and more tokens
    status, answer = rough.post(server, TEXT, prompt=prompts, max_tokens=1)
    assert (status, len(answer["choices"])) == (200, 32)


# Everything held for a caller is counted.


def test_waiting_calls_count_for_the_ids_that_they_hold(server):
    endless = pb.GenerateRequest(prompt="a", stopping={"ignore_eos": True})
    rows = [server.inference.GenerateStream(endless, PATIENCE, AUTHORIZED) for _ in range(8)]
    request = pb.GenerateRequest(tokens={"ids": [1] * 4_000_000}, keep_last_prompt_tokens=8)
    request.stopping.ignore_eos = True
    with server.peak() as peak:
        calls = []
        for _ in range(40):
            calls.append(server.inference.GenerateStream(request, PATIENCE, AUTHORIZED))
            calls[-1].initial_metadata()
    with refused("RESOURCE_EXHAUSTED", "limit of 536870912 bytes", "retry later"):
        next(calls[-1])
    assert peak.mib < 600
    small = server.tokenizer.Tokenize(tokenizer_pb2.TokenizeRequest(prompt="a"), PATIENCE, AUTHORIZED)
    assert small.token_ids
    for call in (*rows, *calls):
        call.cancel()


def test_bodies_count_from_their_first_byte(strict):
    with rough.left_open(strict, rough.head(TEXT, 16_000_000) + b" " * 15_000_000, 5) as connections:
        assert rough.post(strict, TEXT, **SHORT)[0] == 200
        statuses = [rough.response(connection)[0] for connection in connections]
    assert set(statuses) <= {408, 429} and 408 in statuses


def test_unread_answers_have_a_bound_in_total(folder):
    with capped(folder, limits={"UNSENT_BYTES": 16 << 20}) as server:
        whole = rough.submit(server, **rough.SCORED).result()
        before = server.memory().live_mib
        with rough.unread_streams(server, 40) as streams:  # 100 MB
            memory = server.memory()
            assert memory.counted_bytes < 18 << 20 and memory.live_mib - before < 30
            time.sleep(1)  # Only then does a reader count as stopped, and give way to one that reads.
            assert rough.submit(server, **rough.SCORED).result().prompt_logprobs == whole.prompt_logprobs
            endings = []
            for stream in streams:
                try:
                    endings.append(len(joined(stream).prompt_logprobs))
                except grpc.RpcError as error:
                    assert "unsent answers" in error.details()
                    endings.append(error.code().name)
        assert set(endings) == {999, "RESOURCE_EXHAUSTED"}
        wait_until(lambda: server.memory().counted_bytes == 0)


def test_a_grpc_reader_that_takes_nothing_is_dropped(strict):
    since = len(strict.log)
    with rough.unread_streams(strict, 1) as (stream,):
        logged(strict, since, "GenerateStream code=RESOURCE_EXHAUSTED")
        assert strict.memory().counted_bytes < 64 << 10
        with refused("RESOURCE_EXHAUSTED", "took nothing for 2 seconds"):
            list(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_an_http_reader_that_takes_nothing_is_dropped(strict, stream):
    since, data = len(strict.log), rough.request(TEXT, rough.ECHOED | {"stream": stream})
    with rough.left_open(strict, data, 1, window=4096) as (connection,):
        logged(strict, since, "completions. code=(RESOURCE_EXHAUSTED|CANCELLED)")
        assert rough.response(connection)[0] is None


def test_logprobs_have_a_bound_over_all_choices_unless_they_are_streamed(strict):
    body = {"prompt": "a", "n": 256, "logprobs": 20, "max_tokens": 10, "ignore_eos": True}
    status, answer = rough.post(strict, TEXT, **body)
    assert status == 400 and "50000 unsent logprobs" in answer["error"]["message"]
    strict.wait_until_idle()
    status, events = rough.exchange(strict, rough.request(TEXT, body | {"stream": True}))
    assert status == 200 and events.count(b'"length"') == 256


@pytest.mark.parametrize(
    ("data", "statuses"),
    [
        (b"", [None]),
        (HEALTHZ, [408]),
        (HEALTHZ + b"\r\n" + HEALTHZ, [200, 408]),
        (rough.head(TEXT, 99) + b"{", [408]),
        (rough.head(TEXT, 99, key="wrong") + b"{", [401, None]),
    ],
    ids=["nothing", "headers", "second headers", "body", "refused body"],
)
def test_a_request_that_never_ends_is_timed_out(strict, data, statuses):
    with rough.left_open(strict, data, 1) as (connection,):
        assert [rough.response(connection)[0] for _ in statuses] == statuses
        assert connection.recv(1) == b""


def test_a_trickle_is_timed_out_but_not_a_slow_body_or_an_idle_connection(strict):
    body = json.dumps(SHORT).encode().ljust(16 * 8192)
    with ExitStack() as stack:
        idle, slow, trickle = (stack.enter_context(rough.connect(strict)) for _ in range(3))
        idle.sendall(HEALTHZ + b"\r\n")
        assert rough.response(idle)[0] == 200
        slow.sendall(rough.head(TEXT, len(body)))
        trickle.sendall(rough.head(TEXT, 16))
        for start in range(0, len(body), 8192):
            time.sleep(0.25)
            slow.sendall(body[start : start + 8192])
            with suppress(ConnectionError):
                trickle.sendall(b" ")
        idle.sendall(HEALTHZ + b"\r\n")
        assert [rough.response(connection)[0] for connection in (idle, slow)] == [200, 200]
        assert rough.response(trickle)[0] in (408, None)


def test_a_grpc_request_that_never_comes_is_timed_out(strict):
    with ExitStack() as stack:
        calls = [stack.enter_context(rough.unsent_requests(strict, 1, method))[0] for method in READING]
        for call in calls:
            with refused("RESOURCE_EXHAUSTED", "within 2 seconds"):
                call.result()


def test_unfinished_connections_cannot_take_every_descriptor(server):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with rough.left_open(server, HEALTHZ, 1100):
        assert rough.post(server, TEXT, **SHORT)[0] == 200
        other = Connection(server.target, [("grpc.use_local_subchannel_pool", 1)])
        with other.channel:
            assert other.health().state == pb.SERVER_STATE_SERVING
    with ExitStack() as stack:
        for _ in range(1100):
            stack.enter_context(socket.create_connection(server.target.split(":"), PATIENCE))
        assert rough.post(server, TEXT, **SHORT)[0] == 200
        assert sum(process.num_fds() for process in server.processes) < 700


# Ordinary callers.


@pytest.mark.parametrize("chunked", [False, True])
def test_an_upgrade_is_declined_and_the_body_is_kept(server, chunked):
    more = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAAAAIAAAAA\r\n"
    body = json.dumps(SHORT).encode()
    expected = rough.post(server, TEXT, **SHORT)[1]["choices"]
    head = rough.head(TEXT, None if chunked else len(body), more=more)
    body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body) if chunked else body
    with rough.connect(server) as connection:
        for pieces in ([head + body], [head, body]):
            for piece in pieces:
                connection.sendall(piece)
                server.health()
            status, content = rough.response(connection)
            assert (status, json.loads(content)["choices"]) == (200, expected)


@pytest.mark.parametrize("data", [b"CONNECT a:1 HTTP/1.1\r\n\r\n", b"\x16\x03\x01", b"GET\r\n\r\n"])
def test_what_is_not_a_request_is_refused(server, data):
    assert rough.exchange(server, data)[0] == 400


@pytest.mark.parametrize("behind", [1, 40])
def test_closing_a_pipeline_frees_its_slots(server, behind):
    since, data = (
        len(server.log),
        rough.request(TEXT, {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}),
    )
    with rough.connect(server) as connection:
        connection.sendall(data)
        wait_until(lambda: not server.is_idle())
        connection.sendall(data * behind)
        server.health()
    assert logged(server, since, r"completions. code=(\w+)") == ["CANCELLED"]


@pytest.mark.parametrize(("sent", "answered"), [(10, 10), (1000, 1)])
def test_a_short_pipeline_is_answered_and_a_long_one_closed_after_its_first(server, sent, answered):
    with rough.connect(server) as connection:
        connection.sendall((HEALTHZ + b"\r\n") * (sent - 1) + HEALTHZ + b"Connection: close\r\n\r\n")
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == answered


def test_an_abort_that_comes_first_misses_and_a_cancel_never_does(server):
    since = len(server.log)
    request = pb.GenerateRequest(request_id="early", prompt="a", stopping={"ignore_eos": True})
    assert not server.inference.Abort(pb.AbortRequest(request_id="early"), PATIENCE, AUTHORIZED).aborted
    call = server.inference.GenerateStream(request, PATIENCE, AUTHORIZED)
    assert next(call).token_ids
    call.cancel()
    request.ClearField("request_id")
    for _ in range(20):
        server.inference.Generate.future(request, PATIENCE, AUTHORIZED).cancel()
    logged(server, since, "code=CANCELLED .*request_id=early")
    server.wait_until_idle()
    assert "outcome=length" not in server.log[since:]


def test_a_grammar_whose_trial_is_killed_is_tried_again(server):
    def child():
        return next(
            (c for c in psutil.Process(server.process.pid).children() if "trial" in str(c.cmdline())), None
        )

    assert rough.submit(server, prompt="a", constraint={"regex": "yes"}).result().text == "yes"
    victim = child()
    victim.suspend()
    call = rough.submit(server, prompt="a", constraint={"regex": "no"})
    time.sleep(0.5)
    assert not call.done()
    victim.kill()
    assert call.result().text == "no"


def test_an_unknown_route_or_method_leaves_a_line_without_its_name(server):
    since = len(server.log)
    assert rough.post(server, "/secret")[0] == 404
    with refused("UNIMPLEMENTED"):
        server.channel.unary_unary("/secret/Method")(b"", PATIENCE)
    logged(server, since, r'method="POST \*" code=NOT_FOUND .*http_status=404')
    logged(server, since, "method=_OTHER code=UNIMPLEMENTED")
    assert "secret" not in server.log[since:]


def test_finished_answers_that_are_read_slowly_have_the_whole_drain(folder):
    with capped(folder, "--drain-seconds", PATIENCE) as server:
        narrow = Connection(server.target, rough.SMALL_WINDOW)
        request = pb.GenerateRequest(**rough.SCORED).SerializeToString()
        data = rough.request(TEXT, rough.ECHOED | {"n": 2})
        with narrow.channel, rough.left_open(server, data, 1, window=4096) as (connection,):
            # Read as a stream, a unary answer waits for its reader.
            unary = narrow.channel.unary_stream(rough.GENERATE)(request, PATIENCE, AUTHORIZED)
            unary.initial_metadata()
            connection.recv(1, socket.MSG_PEEK)
            server.wait_until_idle()
            server.process.terminate()
            time.sleep(4)
            assert server.process.poll() is None and "code=OK" not in server.log
            (message,) = unary
            assert len(pb.GenerateResponse.FromString(message).prompt_logprobs) == 999
            assert len(json.loads(rough.response(connection)[1])["choices"]) == 2
        assert server.process.wait(PATIENCE) == 0
        assert server.log.count("code=OK") == 3

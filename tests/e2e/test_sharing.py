"""Several callers on one server, through both ports: who waits, who gives way, and what is recorded."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count

import grpc
import httpx
import pytest
from slotline.client import Client
from slotline.server import security
from slotline.server.telemetry import metrics
from slotline.server.telemetry.logs import TextFormatter
from slotline.v1 import inference_pb2 as pb

from tests import folders
from tests.e2e.helpers import Steps, random_ids, refused
from tests.serving import PATIENCE, serve, wait_until
from tests.telemetry.collector import attributes
from tests.telemetry.conftest import serve_traced
from tests.telemetry.test_metrics import families, scrape

KEYS = "batch name=batch\nchat name=chat\nbound max-running=1 max-priority=-1 name=bound\nnameless\n"
ROWS, PLACES, SLOTS = 2, 72, 32768
LONG = 10_000  # tokens of an answer that only the test will end
_SEEDS = count()


class Team:
    """A caller on one port. Its calls run in threads, and return their status."""

    def __init__(self, server, port, key, pool):
        self.server, self.port, self.pool = server, port, pool
        self.headers = {"authorization": f"Bearer {key}"}
        self.client = Client(channel=server.channel, api_key=key)

    def call(self, prompt, new_tokens, priority=0, request_id="", timeout=PATIENCE):
        if self.port == "grpc":
            options = {"priority": priority, "request_id": request_id, "ignore_eos": True}
            try:
                self.client.generate(prompt, max_new_tokens=new_tokens, timeout=timeout, **options)
            except grpc.RpcError as error:
                return error.code().name
            return "OK"
        body = {"prompt": prompt, "max_tokens": new_tokens, "priority": -priority, "ignore_eos": True}
        answer = post(self.server, body, self.headers | {"slotline-request-id": request_id}, timeout)
        return {200: "OK", 429: "RESOURCE_EXHAUSTED", 401: "UNAUTHENTICATED"}[answer.status_code]

    def begin(self, request_id, length=3, new_tokens=LONG, priority=0):
        """Returns the call's future and its prompt, once the server has it."""
        prompt = random_ids(length, next(_SEEDS))
        future = self.pool.submit(self.call, prompt, new_tokens, priority, request_id)
        wait_until(lambda: future.done() or self.live().get(request_id, pb.LiveRequest()).usage.prompt_tokens)
        return future, prompt

    def live(self):
        return {request.request_id: request for request in self.client.list_requests().requests}

    def fill_rows(self, priority=0):
        for row in range(ROWS):
            self.begin(f"row-{row}", priority=priority)
        wait_until(lambda: all(request.usage.generated_tokens for request in self.live().values()))


_HTTP = httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def post(server, body, headers, timeout=PATIENCE):
    return _HTTP.post(f"http://{server.http}/v1/completions", json=body, headers=headers, timeout=timeout)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    folders.save_llama(folder, vocab_size=256, max_position_embeddings=SLOTS)
    (folder / "keys").write_text(KEYS)
    flags = ("--kv-slots", SLOTS, "--max-running", ROWS, "--max-waiting", PLACES, "--step-tokens", 64)
    with serve_traced(
        "grpc", folder, *flags, "--http", "127.0.0.1:0", "--api-key-file", folder / "keys"
    ) as s:
        yield s


@pytest.fixture(params=["grpc", "http"])
def teams(server, request):
    with ThreadPoolExecutor(100) as pool:
        teams = {key: Team(server, request.param, key, pool) for key in ("batch", "chat", "bound")}
        try:
            yield teams
        finally:
            for team in teams.values():
                for request_id in reversed(team.live()):
                    team.client.abort(request_id)
    server.wait_until_idle()


@pytest.fixture
def calls(caplog):
    """Gives the fields of the logged calls."""
    caplog.set_level(logging.INFO, "slotline.calls")

    def logged(**wanted):
        lines = [record.fields for record in caplog.records if record.name == "slotline.calls"]
        return [fields for fields in lines if wanted.items() <= fields.items()]

    return logged


@contextmanager
def held(server):
    with Steps(server) as steps:
        steps.hold_at(1)
        steps.wait_until_held()
        yield steps


def steps_to_start(server, team, priority):
    """Of a short call, counted from the step in which it arrives."""
    with held(server) as steps:
        future, prompt = team.begin("short", 10, 2, priority)
        steps.resume()
        assert future.result() == "OK"
    return next(index for index, prompts in enumerate(steps.launched) if prompt in prompts)


def test_a_chat_takes_a_row_from_a_lower_priority(server, teams):
    teams["batch"].fill_rows(priority=-10)
    assert steps_to_start(server, teams["chat"], priority=0) == 1
    assert [request.usage.preemptions for request in teams["batch"].live().values()] == [0, 1]


def test_a_higher_priority_does_not_wait_while_a_long_prompt_is_read(server, teams):
    teams["batch"].begin("long", 30_000, 1, priority=-100)
    assert steps_to_start(server, teams["chat"], priority=100) == 1
    assert teams["batch"].live()["long"].usage.generated_tokens == 0


@pytest.mark.parametrize("priority", [100, -10], ids=["a higher priority", "another caller"])
def test_the_newest_call_gives_up_its_place_in_a_full_queue(server, teams, priority, calls):
    batch = teams["batch"]
    batch.fill_rows(priority=200)
    with held(server):
        waiting = [batch.begin(f"low-{number}", priority=-10)[0] for number in range(PLACES)]
        assert batch.call([5], 1, priority=-10) == "RESOURCE_EXHAUSTED"
        chat, _ = teams["chat"].begin("chat", 10, 2, priority)
        assert waiting.pop().result() == "RESOURCE_EXHAUSTED"
    assert not any(call.done() for call in waiting)
    batch.client.abort("row-0")
    if priority < 0:  # Neither has been served at this priority, so the first to come has the first turn.
        wait_until(lambda: batch.live()["low-0"].usage.generated_tokens)
        batch.client.abort("low-0")
    assert chat.result() == "OK"
    assert not any(call.done() for call in waiting[1:])
    assert "row-1" in batch.live()  # or chat may have waited for that row
    assert calls(request_id=f"low-{PLACES - 1}", outcome="resource_exhausted", caller="batch")


def test_callers_take_turns(teams):
    batch = teams["batch"]
    batch.fill_rows()
    with held(batch.server):
        for number in range(68):
            batch.begin(f"job-{number}")
    before = batch.live()["row-0"].usage.generated_tokens
    chat, _ = teams["chat"].begin("chat", 10, 2)
    wait_until(lambda: batch.live()["row-0"].usage.generated_tokens > before + 3)
    batch.client.abort("row-0")
    assert chat.result() == "OK"
    assert len(batch.live()) == 69


def test_a_small_call_passes_one_that_waits_for_slots(teams):
    batch = teams["batch"]
    batch.begin("running")
    batch.begin("large", 32_700, 1)
    assert batch.call([5] * 10, 2) == "OK"
    assert [request.running for request in batch.live().values()] == [True, False]
    batch.client.abort("running")
    wait_until(lambda: batch.live()["large"].running)


def test_a_key_bounds_its_priority_and_its_rows_and_lists_only_its_own(teams):
    bound = teams["bound"]
    began = time.monotonic()
    bound.begin("first", 4, priority=7)
    bound.begin("second", 5, priority=-5)
    assert teams["chat"].call([5], 2, priority=-9) == "OK"
    first, second = bound.live().values()
    assert (first.request_id, first.running, first.priority, first.usage.prompt_tokens) == (
        "first",
        True,
        -1,
        4,
    )
    assert (second.HasField("running"), second.running, second.priority) == (True, False, -5)
    assert first.usage.generated_tokens > second.usage.generated_tokens == 0
    assert 0 < second.age.ToNanoseconds() < first.age.ToNanoseconds() < 1e9 * (time.monotonic() - began)
    assert teams["chat"].live() == {}
    with refused("UNAUTHENTICATED"):
        Client(channel=bound.server.channel).list_requests()


def test_a_call_that_expires_in_the_queue_is_counted_as_that(server, teams, calls):
    chat, name = teams["chat"], "slotline_queue_duration_seconds_count"
    teams["batch"].fill_rows()
    with held(server):
        before = scrape(server)[name]
        # grpc sends the first one's timeout again for the others, which leave before the server expects.
        timeouts = [3.0, *[2.92] * 8]
        expired = []
        for timeout in timeouts:
            expired.append(chat.pool.submit(chat.call, [5], 1, timeout=timeout))
            wait_until(lambda: len(chat.live()) == len(expired) or expired[0].done())
        lines = wait_until(lambda: len(found := calls(caller="chat", generated_tokens=0)) == 9 and found)
        assert scrape(server)[name] - before == 9
    # HTTP has no deadline, and only sees its caller leave.
    assert {line["outcome"] for line in lines} == {
        "deadline_exceeded" if chat.port == "grpc" else "cancelled"
    }
    assert all(0 < line["queued_ms"] <= line["total_ms"] for line in lines)


def test_refusals_can_be_traced(server, calls):
    key, sidecar = {"authorization": "Bearer chat"}, {"x-request-id": "from-the-sidecar"}
    for headers, body, status in ((key, {"prompt": 1.5}, 400), (key, {"prompt": [999]}, 400), ({}, {}, 401)):
        answer = post(server, body, headers | sidecar)
        (line,) = wait_until(lambda a=answer: calls(request_id=a.headers["slotline-request-id"]))
        assert (answer.status_code, line["x_request_id"]) == (status, "from-the-sidecar")
        assert line["peer"].startswith("127.0.0.1:")

    with refused("INVALID_ARGUMENT") as caught:
        next(server.enqueue(tokens={"ids": [999]}, metadata=[*(key | sidecar).items()]))
    request_id = dict(caught.value.trailing_metadata())["slotline-request-id"]
    assert calls(request_id=request_id, x_request_id="from-the-sidecar", caller="chat")
    with refused("UNAUTHENTICATED"):
        server.generate(tokens={"ids": [5]})
    assert calls(code="UNAUTHENTICATED")[-1]["peer"].startswith("127.0.0.1:")


def test_logs_spans_and_counters_name_the_caller(server, teams, calls):
    chat, before = teams["chat"], scrape(server)
    assert chat.call([5, 6, 7], 4, request_id=f"named-{chat.port}") == "OK"
    assert Team(server, chat.port, "nameless", None).call([5], 1, request_id="nameless") == "OK"
    assert "caller" not in wait_until(lambda: calls(request_id="nameless"))[0]
    assert calls(request_id=f"named-{chat.port}", caller="chat")
    span, _ = server.collector.tree(f"named-{chat.port}", "Generate" if chat.port == "grpc" else "POST")
    assert attributes(span)["caller"] == "chat"
    added = scrape(server) - before
    counters = ("prompt_tokens", "generated_tokens", "outcomes")
    assert [added[f"slotline_{name}_total", "chat"] for name in counters] == [3, 4, 1]
    assert [added[f"slotline_{name}_total"] for name in counters] == [4, 5, 2]


def test_a_header_forges_no_field_and_the_metrics_stay_bounded(bare_folder, monkeypatch, caplog):
    monkeypatch.setattr(metrics, "_MOST_CALLERS", 3)
    caplog.set_level(logging.INFO, "slotline.calls")
    names = ['a" code=FORGED \\', "b} 1", "c", *map(str, range(20)), "c"]
    flags = ("--device", "cpu", "--kv-slots", 64, "--http", "127.0.0.1:0", "--caller-header", "x-team")
    with serve(bare_folder, *flags) as server:
        for name in names:
            headers = [("x-team", name), ("x-request-id", name * 300)]
            list(server.enqueue(tokens={"ids": [5]}, max_new_tokens=1, metadata=headers))
        (family,) = [family for family in families(server) if family.name == "slotline_generated_tokens"]
    counts = {sample.labels.get("caller", ""): sample.value for sample in family.samples}
    assert counts == {"": 0, names[0]: 1, names[1]: 1, "c": 2, "_OTHER": 20}
    first = next(record for record in caplog.records if record.name == "slotline.calls")
    assert r' caller="a\" code=FORGED \\" peer=' in TextFormatter().format(first)
    assert len(first.fields["x_request_id"]) == 256


def test_keys_are_rotated_under_load_and_a_bad_file_changes_nothing(bare_folder, tmp_path, caplog):
    file, versions = tmp_path / "keys", count()

    def swap(text):
        """As Kubernetes does."""
        (version := tmp_path / f"version-{next(versions)}").write_text(text)
        (tmp_path / "link").symlink_to(version)
        (tmp_path / "link").replace(file)

    def keep_calling(port):
        while not enough.is_set():
            statuses.append(Team(server, port, in_use[port], None).call([5], 2))
            in_use[port] = key

    def is_answered(key, status):
        return all(Team(server, port, key, None).call([5], 1) == status for port in in_use)

    swap("old name=shop\n")
    key, statuses, enough = "old", [], threading.Event()
    in_use = {"grpc": key, "http": key}
    flags = ("--device", "cpu", "--kv-slots", 64, "--http", "127.0.0.1:0", "--api-key-file", file)
    with ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(security, "_REREAD_SECONDS", 0.05)
        server = stack.enter_context(serve(bare_folder, *flags))
        callers = [stack.enter_context(ThreadPoolExecutor(1)).submit(keep_calling, port) for port in in_use]
        stack.callback(enough.set)
        for spoil, phrase in (
            (lambda: swap("new nme=shop\n"), "Line 1"),
            (lambda: swap(""), "holds no key"),
            (file.unlink, "Cannot read"),
        ):
            spoil()
            wait_until(lambda phrase=phrase: phrase in caplog.text, phrase)
        swap("old name=shop\nnew name=shop\n")
        wait_until(lambda: is_answered("new", "OK"))
        key = "new"
        wait_until(lambda: set(in_use.values()) == {"new"})
        swap("new name=shop\n")
        wait_until(lambda: is_answered("old", "UNAUTHENTICATED"))
    assert [caller.result() for caller in callers] == [None, None]
    assert set(statuses) == {"OK"}
    assert caplog.text.count("The old keys stay in use") == 3

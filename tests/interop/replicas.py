"""Calls through a proxy to two replicas, the fixtures `a` and `b`, whose answers carry their names."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS
from tests.serving import PATIENCE, Connection, joined, wait_until

ID = "slotline-request-id"
# The pool admits 32 endless requests, each of which may fill its context.
FLAGS = ("--device", "cpu", "--kv-slots", 1 << 21, "--drain-seconds", PATIENCE, "--http", "127.0.0.1:0")


class Proxy(Connection):
    def begin(self, request_id):
        """Returns a stream that has generated."""
        request = pb.GenerateRequest(**ENDLESS)
        call = self.inference.GenerateStream(request, timeout=PATIENCE, metadata=[(ID, request_id)])
        next(call)
        return call

    def abort(self, request_id):
        request = pb.AbortRequest(request_id=request_id)
        return self.inference.Abort(request, timeout=PATIENCE, metadata=[(ID, request_id)])


def running(replica):
    return replica.health().load.running_requests


def outcomes(replica):
    metrics = httpx.get(f"http://{replica.http}/metrics", timeout=PATIENCE, trust_env=False).text
    return re.findall(r'^slotline_outcomes_total\{.*outcome="(\w+)".*\} [1-9]', metrics, re.M)


def spread(proxy, a, count=12):
    """Starts endless streams. Returns those on `a` and those on the other replica, by id."""
    on_a, on_b = {}, {}
    for request_id in (f"job-{number}, {number**3}" for number in range(count)):
        call = proxy.begin(request_id)
        (on_a if running(a) > len(on_a) else on_b)[request_id] = call
    assert on_a and on_b
    return on_a, on_b


def abort_all(proxy, calls, replica_name):
    for request_id, call in calls.items():
        assert proxy.abort(request_id).aborted
        answer = joined(call)
        assert (answer.finish_reason, answer.model) == (pb.FINISH_REASON_ABORTED, replica_name)


@contextmanager
def traffic(connection):
    """Eight callers that never pause. Gives a way to wait for a replica's answers. Raises a failed call."""
    replicas, enough = [], threading.Event()

    def call(streams):
        fields = ENDLESS | {"max_new_tokens": 8}
        while not enough.is_set():
            answer = joined(connection.stream(**fields)) if streams else connection.generate(**fields)
            assert len(answer.token_ids) == 8
            replicas.append(answer.model)

    def wait_for_answers(name):
        seen = replicas.count(name)
        wait_until(
            lambda: replicas.count(name) > seen + 20 or any(c.done() for c in callers), f"calls to {name}"
        )

    with ThreadPoolExecutor(8) as pool:
        callers = [pool.submit(call, streams=number % 2) for number in range(8)]
        try:
            yield wait_for_answers
        finally:
            enough.set()
    for caller in callers:
        caller.result()

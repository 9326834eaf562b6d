"""Ways to watch an in-process server, and to hold it at a chosen moment."""

import random
import threading
from contextlib import contextmanager

import grpc
import pytest
from slotline.server.security import EVERYONE

from tests.serving import PATIENCE, wait_until

# A request that only the test will end.
ENDLESS = {"tokens": {"ids": [5, 6, 7]}, "stopping": {"ignore_eos": True}}


def random_ids(count, seed):
    chance = random.Random(seed)
    return [chance.randrange(3, 256) for _ in range(count)]


@contextmanager
def refused(code, *phrases):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    for phrase in phrases:
        assert phrase in caught.value.details()


def live_call(server, request_id):
    return server.server.generator._by_id.get((EVERYONE, request_id))


class Steps:
    """Records the prompts in each step that is launched. It can hold steps back, or make one raise."""

    def __init__(self, server):
        self.launched = []
        self.error = None  # raised by the next step
        self._runner = server.server.engine._runner
        self._limit = float("inf")
        self._changed = threading.Condition()

    def __enter__(self):
        forward = self._runner.forward

        def watched(step):
            sequences = step.decodes + [chunk.sequence for chunk in step.chunks]
            with self._changed:
                self.launched.append([sequence.request.prompt for sequence in sequences])
                assert self._changed.wait_for(lambda: len(self.launched) < self._limit, PATIENCE)
                error, self.error = self.error, None
            if error:
                raise error
            return forward(step)

        self._runner.forward = watched
        return self

    def __exit__(self, *_):
        self.resume()
        del self._runner.forward

    def hold_at(self, count):
        """The step that is this many from now will not finish until `resume`."""
        with self._changed:
            self._limit = len(self.launched) + count
            self._changed.notify()

    def wait_until_held(self):
        wait_until(lambda: len(self.launched) == self._limit, "the step to be held")

    def resume(self):
        self.hold_at(float("inf"))

    def holding(self, prompt):
        return sum(prompt in step for step in self.launched)

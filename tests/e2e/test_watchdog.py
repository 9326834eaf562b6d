"""A step that never returns, and one that is only slow."""

import time

import pytest
from slotline.server.app import lifecycle, watchdog
from slotline.server.app.watchdog import Watchdog
from slotline.server.engine.runner.sampler import Sampler
from slotline.v1 import inference_pb2 as pb

from tests.e2e.helpers import ENDLESS, Steps
from tests.serving import PATIENCE, serve, serve_process, wait_until


def ticks_until_hung(dog, step):
    return next(ticks for ticks in range(100_000) if dog.is_hung(step))


@pytest.mark.parametrize(
    ("token_seconds", "step_tokens", "seconds"),
    [(0.005, 8192, 60), (0.02, 8192, 164), (1.5, 256, 384)],
)
def test_patience_follows_the_speed_of_the_device(token_seconds, step_tokens, seconds):
    dog = Watchdog()
    dog.calibrate(token_seconds, step_tokens)
    assert ticks_until_hung(dog, 1.0) == seconds


def test_idle_and_busy_are_never_hung_and_a_slow_step_earns_patience():
    assert ticks_until_hung(Watchdog(), 1.0) == 600
    dog = Watchdog()
    dog.calibrate(0, 1)
    assert not any(dog.is_hung(step) for step in [None] * 1000 + list(range(1000)) + [0.5] * 31)
    assert ticks_until_hung(dog, 0.25) == 300


def test_a_slow_device_stays_healthy(bare_folder, monkeypatch):
    dog, forward = Watchdog(), Sampler.forward
    monkeypatch.setattr(lifecycle, "Watchdog", lambda: dog)
    monkeypatch.setattr(watchdog, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "_LEAST_TICKS", 5)
    dog._patience = PATIENCE * 100
    monkeypatch.setattr(Sampler, "forward", lambda *step: time.sleep(0.2) or forward(*step))
    with serve(bare_folder, "--device", "cpu", "--kv-slots", 64) as server, Steps(server) as steps:
        steps.hold_at(1)
        answer = server.submit(max_new_tokens=1, **ENDLESS)
        steps.wait_until_held()
        wait_until(lambda: dog._ticks > 50 or answer.done())
        assert server.health().state == pb.SERVER_STATE_SERVING
        steps.resume()
        assert answer.result().token_ids


HANGING = """
import threading
from slotline.server import cli
from slotline.server.app import watchdog
from slotline.server.engine.runner.sampler import Sampler

forward = Sampler.forward

def hang(self, step):
    if any(chunk.sequence.request.priority for chunk in step.chunks):
        watchdog._TICK_SECONDS = 0.001
        threading.Event().wait()
    return forward(self, step)

Sampler.forward = hang
cli.main()
"""


def test_a_hung_device_ends_every_call_and_exits_with_one(bare_folder):
    flags = ("--device", "cpu", "--kv-slots", 8192, "--max-running", 2, "--step-tokens", 8)
    with serve_process(bare_folder, *flags, entry=("-c", HANGING)) as server:
        running = server.enqueue(**ENDLESS)
        hanging = server.submit(priority=1, max_new_tokens=1, **ENDLESS)
        assert hanging.code().name == "UNAVAILABLE"
        assert running.code().name == "UNAVAILABLE"
        assert server.process.wait(PATIENCE) == 1
        assert "must be restarted: the device is hung" in server.log

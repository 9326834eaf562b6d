"""The choice of a CPU's threads, on made-up timings."""

import random

import numpy as np
import pytest
import torch
from slotline.server.engine.runner.batch import HostBatch
from slotline.server.engine.runner.threads import Threads, step_work
from slotline.server.kernels.interface import Spans

from tests import folders
from tests.serving import serve

# The milliseconds of a step of one token, by threads.
OWN = {2: 16, 1: 24}
SHARED = {2: 100, 1: 24}
MANY = {16: 10, 15: 10.4, 8: 14, 4: 25, 2: 48, 1: 95}
ONE_NEIGHBOUR = MANY | {16: 150}
CROWDED = {16: 400, 15: 390, 8: 380, 4: 390, 2: 300, 1: 100}
CHAT = [40, *[1] * 30]  # a prompt and its answer


def slowdown(threads, machine, steps, sizes=(1,), seed=0, stalls=()):
    """Over the best count's time. `stalls` maps a count to a step's chance of taking ten times as long."""
    chance, taken, totals = random.Random(seed), 0, dict.fromkeys(machine, 0)
    for step in range(steps):
        tokens, noise, luck = sizes[step % len(sizes)], chance.uniform(0.9, 1.1), chance.random()
        times = {
            count: ms / 1000 * (0.9 + 0.1 * tokens) * noise * (10 if luck < dict(stalls).get(count, 0) else 1)
            for count, ms in machine.items()
        }
        threads.record(seconds := times[threads.choose(tokens)])
        taken += seconds
        totals = {count: totals[count] + times[count] for count in machine}
    return taken / min(totals.values())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("sizes", [[1], CHAT, random.Random(0).choices(range(1, 257), k=999)])
@pytest.mark.parametrize(
    ("machine", "bound"), [(OWN, 1.01), (MANY, 1.03), (SHARED, 1.1), (ONE_NEIGHBOUR, 1.2), (CROWDED, 1.2)]
)
def test_it_stays_near_the_best_count(machine, bound, sizes, seed):
    assert slowdown(Threads(max(machine)), machine, 3000, sizes, seed) < bound


def test_it_follows_a_neighbour_that_comes_and_goes():
    threads = Threads(2)
    for _ in range(3):
        slowdown(threads, OWN, 300)
        assert slowdown(threads, SHARED, 64) < 1.3  # from the neighbour's first moment
        slowdown(threads, SHARED, 300)
        slowdown(threads, OWN, 150)
        assert slowdown(threads, OWN, 100) < 1.02


@pytest.mark.parametrize("seed", range(5))
def test_stalls_count_only_if_fewer_threads_escape_them(seed):
    assert slowdown(Threads(2), OWN, 3000, seed=seed, stalls={2: 0.3}) < 1.3
    assert slowdown(Threads(2), OWN, 3000, seed=seed, stalls={2: 0.005, 1: 0.005}) < 1.05


def test_a_long_prompt_is_not_taken_for_a_neighbour():
    threads, taken, least = Threads(2), 0, 0
    slowdown(threads, OWN, 300)
    for _ in range(10):
        for end in range(256, 5121, 256):
            spans = Spans(*np.array([[0], [256], [0], [end]], np.int32))
            seconds = 0.07 + end / 10_000
            count = threads.choose(step_work(HostBatch(None, spans)))
            threads.record(seconds * 2 / count)
            taken, least = taken + seconds * 2 / count, least + seconds
    assert taken / least < 1.03


def test_one_core_has_no_choice():
    assert slowdown(Threads(1), {1: 24}, 100, CHAT) == 1


def test_a_server_steps_on_the_chosen_count_and_its_answer_is_the_same(tmp_path, monkeypatch):
    used = []
    request = {"tokens": {"ids": [5, 6, 7]}, "max_new_tokens": 6, "stopping": {"ignore_eos": True}}
    before = torch.get_num_threads()
    with serve(folders.save_llama(tmp_path, vocab_size=256), "--device", "cpu", "--kv-slots", 64) as server:
        expected = server.generate(**request).token_ids
        monkeypatch.setattr(Threads, "choose", lambda self, tokens: 1 + len(used) % 2)
        monkeypatch.setattr(Threads, "record", lambda self, seconds: used.append(torch.get_num_threads()))
        assert server.generate(**request).token_ids == expected
    torch.set_num_threads(before)
    assert used == [1, 2] * 3

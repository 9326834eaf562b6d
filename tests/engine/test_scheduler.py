"""The scheduler's policies, one at a time."""

import random
from statistics import fmean

import pytest
from slotline.server.engine.request import Request
from slotline.server.engine.runner.batch import lay_out
from slotline.server.engine.scheduler.step import StepResult

from .fake_runner import DENSE, memory_of, new_scheduler

EOS = frozenset([0])


def advance(scheduler, token=lambda sequence: 1):
    step = scheduler.plan()
    scheduler.commit(StepResult({s: token(s) for s in step.decodes + step.completed}))
    return step


def test_a_burst_computes_its_shared_prompt_once():
    scheduler = new_scheduler(slots=1000, rows=8, step_tokens=512)
    for own in range(4):
        scheduler.submit(Request([5] * 100 + [own], 3))
    assert [(start, end) for _, start, end in advance(scheduler).chunks] == [(0, 101)] + [(100, 101)] * 3


ROLLING = {
    "windows": {"memory": memory_of(window=64), "window_slots": 2000},
    "states": {"memory": memory_of(states=True), "states": 40},
}


def computed_in_all(scheduler):
    computed = 0
    while not scheduler.idle:
        computed += sum(end - start for _, start, end in advance(scheduler).chunks)
    return computed


@pytest.mark.parametrize("kind", ROLLING)
@pytest.mark.parametrize("step_tokens", [100, 8192])
@pytest.mark.parametrize("own", [0, 5, 50])
def test_with_snapshots_a_burst_computes_its_shared_prompt_at_most_twice(kind, step_tokens, own):
    scheduler = new_scheduler(9000, 16, step_tokens, **ROLLING[kind])
    for number in range(16):
        scheduler.submit(Request([99] * 1000 + [number] * own, 3))
    assert computed_in_all(scheduler) <= 2 * 1000 + 16 * (own + 8)


@pytest.mark.parametrize("kind", ROLLING)
def test_the_next_turn_starts_from_a_snapshot_whether_or_not_it_keeps_the_answer(kind):
    scheduler, prompt = new_scheduler(9000, 4, 512, **ROLLING[kind]), list(range(2, 202))
    scheduler.submit(Request(prompt, 50))
    computed_in_all(scheduler)
    kept, dropped = Request([*prompt, *[1] * 50, 7], 1), Request([*prompt[:-4], 7], 1)
    for request in (kept, dropped):
        scheduler.submit(request)
    computed_in_all(scheduler)
    admitted = scheduler.take_report().admitted
    assert (admitted[kept], admitted[dropped]) == (249, 192)


@pytest.mark.parametrize("kind", ROLLING)
def test_a_prompt_that_is_preempted_halfway_goes_on_from_there(kind):
    scheduler, long = new_scheduler(9000, 1, 100, **ROLLING[kind]), Request([5] * 1000, 1)
    scheduler.submit(long)
    for _ in range(5):
        advance(scheduler)
    scheduler.submit(Request([7], 1, priority=1))
    assert computed_in_all(scheduler) == 1 + 500
    assert scheduler.take_report().preempted == [long]


def test_a_full_pool_of_states_keeps_the_snapshot_of_the_system_prompt():
    scheduler, chance = new_scheduler(99_000, 256, 2048, memory_of(states=True), states=45), random.Random(0)
    for number in range(200):
        scheduler.submit(Request([999] * 2000 + [number] * 100, chance.randint(20, 200)))
    assert computed_in_all(scheduler) == 2 * 2000 + 200 * 100


def test_what_ended_in_nan_leaves_the_cache():
    scheduler = new_scheduler(1000, 4, 512)
    scheduler.submit(Request([5] * 100, 3))
    advance(scheduler, token=lambda sequence: -1)
    load = scheduler.take_report().load
    assert (load.running, load.free_slots, load.cached_slots) == (0, 1000, 0)


def test_an_abort_frees_only_what_nobody_else_holds():
    scheduler = new_scheduler(slots=1000, rows=8, step_tokens=512)
    leader, follower = Request([5] * 100 + [1], 9), Request([5] * 100 + [2, 2], 9)
    scheduler.submit(leader)
    scheduler.submit(follower)
    advance(scheduler)
    scheduler.abort(leader)
    scheduler.abort(follower)
    assert [ending.freed_slots for ending in scheduler.take_report().endings.values()] == [1, 102]


def test_the_newest_of_the_lowest_priority_is_preempted():
    scheduler = new_scheduler(slots=1200, rows=8, step_tokens=512)
    requests = [Request([n], 1000, stop_ids=EOS, priority=priority) for n, priority in enumerate((0, 0, 1))]
    for request in requests:
        scheduler.submit(request)
        advance(scheduler)
    while not (preempted := scheduler.take_report().preempted):
        advance(scheduler)
    assert preempted == [requests[1]]


def test_rows_with_a_long_common_prefix_attend_to_it_together():
    scheduler = new_scheduler(slots=4000, rows=8, step_tokens=4000)
    for prompt in ([7] * 300 + [1], [8] * 300, [7] * 310, [7] * 290 + [2], [7] * 300 + [3]):
        scheduler.submit(Request(prompt, 3))
    advance(scheduler)
    sequences, batch = lay_out(scheduler.plan(), DENSE)
    assert batch.spans.shared == [(0, 4, 290)]
    assert [sequence.arrival for sequence in sequences] == [0, 2, 3, 4, 1]


def serve_a_queue(median, seed):
    """The share of tokens that were computed twice, and how full the pool was while requests waited."""
    chance, slots = random.Random(seed), 40_000
    scheduler, lengths = new_scheduler(slots, rows=1024, step_tokens=8192), {}
    for number in range(1000):
        prompt = [number] * min(1024, 4 + int(chance.lognormvariate(4.9, 1.2)))
        request = Request(prompt, max_new_tokens=30_000, stop_ids=EOS)
        lengths[request] = len(prompt) + min(6 * median, int(median * chance.lognormvariate(0, 0.9)))
        scheduler.submit(request)

    computed, fill = 0, []
    while not scheduler.idle:
        step = advance(scheduler, lambda s: int(len(s.tokens) < lengths[s.request]))
        computed += len(step.decodes) + sum(end - start for _, start, end in step.chunks)
        if (load := scheduler.take_report().load).waiting:
            fill.append(1 - load.free_slots / slots)
    return computed / sum(lengths.values()) - 1, fmean(fill)


@pytest.mark.parametrize("median", [60, 180, 500])
def test_a_full_pool_stays_full_and_recomputes_little_when_limits_are_far_above_real_lengths(median):
    # One queue's fill moves by two points with any change to the steps in which its requests start.
    recomputed, fills = zip(*(serve_a_queue(median, seed) for seed in range(5)), strict=True)
    assert all(0 <= share < 0.02 for share in recomputed)
    assert fmean(fills) > 0.85

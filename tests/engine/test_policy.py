"""Priorities and callers, through the real scheduler and cache."""

import random
from collections import Counter
from itertools import count

import pytest
from slotline.server.engine.request import Request
from slotline.server.engine.scheduler.step import StepResult

from .fake_runner import new_scheduler
from .test_scheduler import EOS, ROLLING, advance

_FIRST_TOKENS = count(2)


def submit(scheduler, prompt, new_tokens, **fields):
    """A request that shares no prefix."""
    scheduler.submit(request := Request([next(_FIRST_TOKENS)] * prompt, new_tokens, **fields))
    return request


def started(step):
    return [chunk.sequence.request for chunk in step.admitted]


def answered(step):
    return [sequence.request for sequence in step.completed]


def keep_busy(scheduler, chance, calls, steps):
    """Each caller keeps so many calls live, with prompts up to so long. Returns the tokens that each got."""
    tokens = Counter()
    for _ in range(steps):
        live = Counter(request.caller for request in scheduler._live)
        for caller, (wanted, longest) in calls.items():
            for _ in range(wanted - live[caller]):
                submit(scheduler, chance.randint(1, longest), chance.randint(1, 40), caller=caller)
        step = advance(scheduler)
        tokens.update(sequence.request.caller for sequence in step.decodes)
        for sequence, start, end in step.chunks:
            tokens[sequence.request.caller] += end - start
        assert not scheduler.take_report().preempted
    return tokens


SCARCE = {"rows": (100_000, 8, 512), "slots": (900, 64, 512), "step tokens": (100_000, 64, 64)}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("scarce", SCARCE)
@pytest.mark.parametrize("longest", [30, 300])
def test_two_busy_callers_get_half_each_though_one_sends_ten_times_the_requests(scarce, longest, seed):
    calls = {"many": (200, 100), "few": (20, longest)}
    tokens = keep_busy(new_scheduler(*SCARCE[scarce]), random.Random(seed), calls, 600)
    assert 0.45 <= tokens["few"] / tokens.total() <= 0.55


@pytest.mark.parametrize("before", [0, 1], ids=["idle", "nearly idle"])
def test_a_caller_that_was_idle_has_no_hoard_of_credit(before):
    scheduler, chance = new_scheduler(*SCARCE["rows"]), random.Random(0)
    submit(scheduler, 1, 1 + 1500 * before, caller="late")
    keep_busy(scheduler, chance, {"early": (50, 100)}, 1500)
    tokens = keep_busy(scheduler, chance, {"early": (50, 100), "late": (50, 100)}, 200)
    assert 0.45 <= tokens["late"] / tokens.total() <= 0.55


def test_a_second_caller_gets_the_next_row_and_one_caller_goes_in_order():
    scheduler = new_scheduler(100_000, 4, 512)
    batch = [submit(scheduler, 20 + n % 7, 10 + n, caller="batch") for n in range(70)]
    order = started(advance(scheduler))
    chat = submit(scheduler, 10, 5, caller="chat")
    while not scheduler.idle:
        order += started(advance(scheduler))
    assert order == [*batch[:4], chat, *batch[4:]]


@pytest.mark.parametrize("step_tokens", [8, 512])
def test_a_higher_priority_takes_the_newest_low_row_at_once(step_tokens):
    scheduler = new_scheduler(100_000, 8, step_tokens)
    low = [submit(scheduler, 1, 1000, priority=-10) for _ in range(20)]
    advance(scheduler)
    chat = submit(scheduler, 10, 5)
    assert started(advance(scheduler)) == [chat]
    assert scheduler.take_report().preempted == [low[7]]


@pytest.mark.parametrize("pool", [{}, *ROLLING.values()], ids=["slots", *ROLLING])
def test_a_higher_priority_takes_only_the_memory_that_it_needs(pool):
    scheduler = new_scheduler(20_000, 64, 512, **pool)
    for _ in range(60):
        submit(scheduler, 200, 200, priority=-1)
    for _ in range(80):
        advance(scheduler)
    assert scheduler.has_waiting
    urgent = submit(scheduler, 1000, 200)
    assert started(advance(scheduler))[0] is urgent
    assert 1 <= len(scheduler.take_report().preempted) <= 3


def test_nothing_is_preempted_for_a_request_that_would_still_not_fit():
    scheduler = new_scheduler(1000, 2, 1000)
    submit(scheduler, 600, 50)
    submit(scheduler, 10, 100, priority=-1)
    advance(scheduler)
    submit(scheduler, 600, 50)
    for _ in range(49):
        assert not started(advance(scheduler))
    assert not scheduler.take_report().preempted


@pytest.mark.parametrize("fields", [{"priority": 100}, {"priority": -100, "caller": "other"}])
def test_a_short_call_does_not_wait_for_a_long_prompt_to_be_read(fields):
    scheduler = new_scheduler(40_000, 8, 256)
    submit(scheduler, 30_000, 5, priority=-100)
    advance(scheduler)
    short = submit(scheduler, 10, 5, **fields)
    assert answered(advance(scheduler)) == [short]


def test_a_lower_prioritys_backlog_does_not_lengthen_the_steps_of_a_higher_one():
    scheduler = new_scheduler(100_000, 8, 8192)
    submit(scheduler, 90_000, 5)
    submit(scheduler, 10, 2, priority=1)
    sizes = [sum(end - start for _, start, end in advance(scheduler).chunks) for _ in range(3)]
    assert sizes == [256, 255, 8192]


def test_small_calls_pass_one_that_waits_for_slots_but_not_for_ever():
    scheduler = new_scheduler(32_768, 64, 8192)
    submit(scheduler, 2000, 30)
    large, medium = submit(scheduler, 32_700, 5), submit(scheduler, 20_000, 5)
    order = []
    while large not in order:
        small = submit(scheduler, 10, 90)
        order += started(advance(scheduler))
        assert len(order) > 20 or order[-1] is small
        assert len(order) < 32_700 / 100
    assert medium not in order


@pytest.mark.parametrize("kind", ROLLING)
def test_others_pass_a_request_that_waits_for_a_snapshot(kind):
    scheduler = new_scheduler(9000, 8, 4096, **ROLLING[kind])
    burst = [Request([1] * 500 + [number] * 50, 3) for number in range(2, 6)]
    for request in burst:
        scheduler.submit(request)
    other = submit(scheduler, 100, 3)
    assert started(advance(scheduler)) == [*burst[:2], other]


@pytest.mark.parametrize("kind", ROLLING)
def test_a_higher_priority_does_not_wait_for_a_snapshot_of_a_lower_one(kind):
    scheduler = new_scheduler(9000, 8, 100, **ROLLING[kind])
    for number in (2, 3):
        scheduler.submit(Request([1] * 1000 + [number] * 50, 3, priority=-1))
    while scheduler.has_waiting:
        advance(scheduler)
    scheduler.submit(urgent := Request([1] * 1000 + [4] * 50, 3))
    assert started(advance(scheduler)) == [urgent]


def test_beyond_its_rows_a_caller_waits_and_others_do_not():
    scheduler = new_scheduler(1000, 8, 512)
    bound = [submit(scheduler, 5, 2, caller="a", max_running=2, priority=n % 2) for n in range(4)]
    free = submit(scheduler, 5, 2, caller="b", priority=-1)
    assert [started(advance(scheduler)) for _ in range(3)] == [[bound[1], bound[3], free], [], bound[::2]]


@pytest.mark.parametrize("seed", range(4))
def test_every_request_of_the_highest_priority_ends_under_a_flood(seed):
    scheduler, chance = new_scheduler(3000, 16, 256), random.Random(seed)
    lengths, preempted = {}, Counter()

    def send(longest, **fields):
        request = submit(scheduler, chance.randint(1, longest), 400, stop_ids=EOS, **fields)
        lengths[request] = len(request.prompt) + chance.choice([5, 20, 300])
        return request

    left = {send(2500, priority=1, caller=number % 3) for number in range(20)}
    for _ in range(6000):
        if len(scheduler._live) < 60:
            send(50, priority=chance.choice([1, 0, -1]), caller=chance.randrange(5))
        step = scheduler.plan()  # never None, which would leave the device idle
        sampled = step.decodes + step.completed
        scheduler.commit(StepResult({s: int(len(s.tokens) < lengths[s.request]) for s in sampled}))
        report = scheduler.take_report()
        preempted.update(request for request in report.preempted if request.priority == 1)
        if not (left := left - report.endings.keys()):
            break
    assert not left
    assert max(preempted.values(), default=0) <= 3


def test_callers_that_have_left_are_forgotten():
    scheduler = new_scheduler(1000, 8, 512)
    for number in range(500):
        submit(scheduler, 5, 2, caller=number, priority=number % 7)
        advance(scheduler)
    assert len(scheduler._policy._lanes) <= 3 and len(scheduler._policy._rows) <= 2

"""The scheduler with a timed budget, on a processor that is only a formula."""

import pytest
from slotline.server.engine.request import Request
from slotline.server.engine.scheduler import Limits, Scheduler
from slotline.server.engine.step import StepResult
from slotline.server.engine.step_budget import STEP_SECONDS, TimedBudget


def timed_scheduler(*prompts):
    scheduler = Scheduler(Limits(slots=40_000, rows=64, step_tokens=256), TimedBudget(hidden_size=576))
    for prompt in prompts:
        scheduler.submit(Request(prompt, 500))
    return scheduler


def advance(scheduler, token_seconds):
    """Returns the step, its prompt tokens and its time. Keys cost more here than the budget assumes."""
    step = scheduler.plan()
    spans = [(1, len(s.slots)) for s in step.decodes] + [(end - start, end) for _, start, end in step.chunks]
    seconds = 0.02 + token_seconds * sum(tokens * (1 + keys / 1000) for tokens, keys in spans)
    scheduler.record_time(seconds)
    scheduler.commit(StepResult(dict.fromkeys(step.decodes + step.completed, 1)))
    return step, sum(end - start for _, start, end in step.chunks), seconds


@pytest.mark.parametrize("token_seconds", [0.0005, 0.0015])
def test_steps_stay_near_their_time_all_through_a_long_prompt(token_seconds):
    scheduler, computed, times = timed_scheduler([1] * 5120), 0, []
    while computed < 5120:
        _, tokens, seconds = advance(scheduler, token_seconds)
        computed += tokens
        times.append(seconds)
    assert max(times) < 1.2 * STEP_SECONDS
    assert sum(times) / len(times) > 0.8 * STEP_SECONDS


def test_a_fast_processor_reaches_the_limit_of_tokens_and_stays_there():
    scheduler = timed_scheduler([1] * 2000)
    assert [advance(scheduler, 0.00001)[1] for _ in range(5)] == [64, 256, 256, 256, 256]


def test_one_stall_is_soon_forgotten():
    scheduler = timed_scheduler([1] * 4000)
    for _ in range(3):
        advance(scheduler, 0.0005)
    advance(scheduler, 100)
    times = [advance(scheduler, 0.0005)[2] for _ in range(6)]
    assert times[0] < 0.5 * STEP_SECONDS < 0.9 * STEP_SECONDS < times[-1]


def test_prompts_and_streams_all_advance_on_a_processor_that_is_always_late():
    scheduler = timed_scheduler(*([number] for number in range(40)), [99] * 3000)
    for _ in range(100):
        step, tokens, _ = advance(scheduler, 1)
    assert len(step.decodes) == 40
    assert 8 <= tokens <= 24


def test_a_burst_still_computes_its_shared_prompt_once():
    scheduler = timed_scheduler(*([5] * 300 + [own] for own in range(4)))
    assert sum(advance(scheduler, 0.002)[1] for _ in range(12)) == 304

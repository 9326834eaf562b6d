import pytest
from slotline.server.engine.request import Request

from .fake_runner import new_scheduler
from .test_scheduler import advance


def pieces_beside_a_stream(prompts, warm_ups=(), **settings):
    """The prompt tokens of each step, until all of these prompts have been computed."""
    scheduler, pieces = new_scheduler(100_000, 64, 8192, **settings), []
    scheduler.submit(Request([1], 1000))
    for group in (*([prompt] for prompt in warm_ups), prompts):
        advance(scheduler)
        for prompt in group:
            scheduler.submit(Request(prompt, 1))
        pieces = list(iter(lambda: sum(end - start for _, start, end in advance(scheduler).chunks), 0))
    return pieces


def test_a_prompt_that_stalls_no_stream_takes_whole_steps():
    scheduler = new_scheduler(100_000, 8, 8192)
    scheduler.submit(Request([2] * 10_000, 1))
    assert [advance(scheduler).chunks[0].end for _ in range(2)] == [8192, 10_000]


@pytest.mark.parametrize(
    ("length", "pieces"), [(200, [200]), (2000, [511, 511, 511, 467]), (16_000, [3327] * 4 + [2692])]
)
def test_beside_a_stream_a_prompt_is_spread_over_steps_of_a_bounded_size(length, pieces):
    assert pieces_beside_a_stream([[2] * length]) == pieces


def test_experts_take_longer_pieces():
    assert pieces_beside_a_stream([[2] * 2000], experts=True) == [1023, 977]


def test_prompts_that_are_mostly_cached_do_not_count_as_a_deep_backlog():
    prompts = [[2] * 2000 + [own] * 60 for own in range(3, 35)]
    assert set(pieces_beside_a_stream(prompts[16:], warm_ups=prompts[:16])[:-1]) <= {255, 383}

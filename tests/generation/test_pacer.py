import asyncio
from collections import defaultdict
from functools import partial
from itertools import pairwise

from slotline.server.generation.pacer import Pacer


def simulate(streams, steps_per_second, working, arrivals=0):
    """Every stream gets a token in each step of one second. Returns the streams woken in each step."""
    woken, queued, step = defaultdict(list), set(), 0

    def wake(stream):
        queued.remove(stream)
        woken[step].append(stream)

    async def run():
        nonlocal step
        pacer = Pacer(lambda: working, clock=lambda: step / steps_per_second)
        while step < steps_per_second:
            step += 1
            for stream in set(range(streams)) - queued:
                queued.add(stream)
                pacer.queue.append(partial(wake, stream))
            pacer.arrivals += arrivals
            pacer.release()
            for _ in range(streams // 4):
                await asyncio.sleep(0)

    asyncio.run(run())
    return woken


def longest_gap(woken, streams):
    turns = [[step for step in woken if stream in woken[step]] for stream in range(streams)]
    return max(later - earlier for steps in turns for earlier, later in pairwise(steps))


def test_no_tokens_are_merged_while_the_scheduler_thread_waits():
    assert longest_gap(simulate(1000, 20, working=False), 1000) == 1


def test_a_scheduler_thread_that_never_waits_slows_all_streams_alike_but_never_a_lone_one():
    woken = simulate(120, 500, working=True)
    assert {len(streams) for streams in woken.values()} <= {5, 6, 7}
    assert longest_gap(woken, 120) in (20, 21)
    assert longest_gap(simulate(1, 900, working=True), 1) == 1


def test_messages_stop_when_a_launch_begins_and_go_on_after_it():
    async def run():
        working, woken = False, []
        pacer = Pacer(lambda: working, clock=lambda: 0)
        pacer.queue.extend(partial(woken.append, stream) for stream in range(64))
        pacer.release()
        await asyncio.sleep(0)
        assert len(woken) == 8  # The loop is free for other work in between.
        working = True
        for _ in range(20):
            await asyncio.sleep(0)
        assert len(woken) == 8
        working = False
        pacer.release()
        for _ in range(13):
            await asyncio.sleep(0)
        assert woken == list(range(64))

    asyncio.run(run())


def test_a_burst_of_new_calls_slows_streams_but_never_stops_them():
    woken = simulate(60, 250, working=True, arrivals=10)
    assert {len(streams) for streams in woken.values()} <= {2, 3, 4}
    assert len(woken) == 250


def test_the_queue_empties_even_if_a_launch_never_ends():
    async def run():
        pacer, last = Pacer(lambda: True), asyncio.Event()
        pacer.queue.extend([lambda: None] * 100 + [last.set])
        pacer.release()
        assert not last.is_set()
        await last.wait()

    asyncio.run(run())

import asyncio
from collections import defaultdict
from functools import partial
from itertools import pairwise

from slotline.server.generation.pacer import Pacer


def simulate(streams, steps_per_second, arrivals=0, lateness=0):
    """Every stream gets a token in each step of one second. Returns the streams woken in each step."""
    woken, queued, step = defaultdict(list), set(), 0

    def wake(stream):
        queued.remove(stream)
        woken[step].append(stream)

    async def run():
        nonlocal step
        pacer = Pacer(clock=lambda: step / steps_per_second)
        while step < steps_per_second:
            step += 1
            for stream in set(range(streams)) - queued:
                queued.add(stream)
                pacer.queue.append(partial(wake, stream))
            pacer.arrivals += arrivals
            pacer.lateness = lateness
            pacer.release()
            for _ in range(30):
                await asyncio.sleep(0)

    asyncio.run(run())
    return woken


def longest_gap(woken, streams):
    turns = [[step for step in woken if stream in woken[step]] for stream in range(streams)]
    return max(later - earlier for steps in turns for earlier, later in pairwise(steps))


def test_light_load_is_not_merged():
    assert longest_gap(simulate(1, 1000), 1) == 1
    assert longest_gap(simulate(32, 110), 32) == 1
    assert longest_gap(simulate(64, 110), 64) == 2


def test_heavy_load_is_spread_evenly_over_steps_and_streams():
    woken = simulate(1000, 50)
    assert {len(streams) for streams in woken.values()} <= {79, 80, 81}
    assert longest_gap(woken, 1000) == 13


def test_a_burst_of_new_calls_slows_streams_but_never_stops_them():
    assert {len(streams) for streams in simulate(1000, 50, arrivals=100).values()} <= {19, 20, 21}


def test_a_device_that_waits_for_the_host_slows_streams_but_never_a_lone_one():
    assert {len(streams) for streams in simulate(1000, 50, lateness=1).values()} <= {29, 30, 31}
    assert longest_gap(simulate(1, 900, lateness=1), 1) == 1


def test_a_burst_of_messages_leaves_the_loop_free_for_other_work():
    async def run():
        now, woken = 0, []
        pacer = Pacer(clock=lambda: now)
        pacer.queue.extend(partial(woken.append, stream) for stream in range(64))
        now = 1
        pacer.release()
        await asyncio.sleep(0)
        assert len(woken) == 8
        for _ in range(14):
            await asyncio.sleep(0)
        assert woken == list(range(64))

    asyncio.run(run())


def test_the_queue_empties_even_if_no_step_follows():
    async def run():
        pacer, last = Pacer(), asyncio.Event()
        pacer.queue.extend([lambda: None] * 300 + [last.set])
        pacer.release()
        assert not last.is_set()
        await last.wait()

    asyncio.run(run())

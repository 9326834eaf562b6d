"""The real engine loop and scheduler over a fake runner, through seeded arrivals, aborts and faults."""

import logging
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from slotline.server.engine.cache import snapshots
from slotline.server.engine.cache.cache import Cache
from slotline.server.engine.engine import Engine
from slotline.server.engine.request import Outcome, Request
from slotline.server.engine.scheduler import admission, drafts, policy
from slotline.server.models.memory import Adapter

from .fake_runner import POISON, FakeRunner, memory_of, new_scheduler, next_token, score_of

ADAPTERS = [Adapter(bytes([n]), np.array([n], np.int32)) for n in range(3)]


class Recorder:
    """A constraint that allows everything."""

    mask = b""

    def __init__(self):
        self.seen = []

    def advance(self, token):
        self.seen.append(token)


class Guesser:
    """A drafter that knows the model, and is wrong about one token in three."""

    def __init__(self, chance):
        self.chance, self.patience = chance, chance.choice([0, 0.5, 1])

    def needs_results(self, decodes):
        return self.chance.random() < self.patience

    def offer(self, sequence, most):
        return self.chance.randint(0, most)

    def draft(self, lengths):
        return {sequence: self.guess(sequence, length) for sequence, length in lengths.items()}

    def guess(self, sequence, length):
        tokens = sequence.tokens.tolist()
        while len(tokens) < sequence.known - 1 + length:
            tokens.append((next_token(tokens, sequence.rope_offset > 0) + (self.chance.random() < 0.3)) % 5)
        return tokens[-length:]


def nodes_below(node):
    for child in node.children.values():
        yield child
        yield from nodes_below(child)


def check_ownership(scheduler, row_count):
    """Every pool adds up, and the tree's counts are true."""
    cache = scheduler._cache
    tree, running = cache._tree, list(scheduler._running)
    nodes = list(nodes_below(tree.root))
    owned = [slot for node in nodes for slot in node.slots]
    private = [slot for sequence in running for slot in sequence.slots[sequence.node.depth :]]
    assert sorted([*cache._pool._free, *owned, *private]) == list(range(cache._pool.size))
    assert all(s.slots[: s.node.depth] == s.node.path_slots() for s in running)

    locks = Counter(node for sequence in running for node in sequence.node.path())
    assert all(node.locks == locks[node] for node in nodes)
    assert tree.unlocked_slots == sum(len(node.slots) for node in nodes if not node.locks)
    assert tree.shared_slots == sum(len(node.slots) for node in nodes if node.locks > 1)
    rows = scheduler._free_rows + [sequence.row for sequence in running]
    assert sorted(rows) == list(range(row_count))

    kept = cache._snapshots._held
    assert set(kept) == {node for node in nodes if node.pinned}
    for index, pool in enumerate(cache._rolling):
        held = [slot for sequence in running for slot in pool.held_by(sequence)]
        holders = Counter(held + [slot for snapshot in kept.values() for slot in snapshot[index]])
        assert pool._holders.tolist() == [holders[slot] for slot in range(pool.size)]
        assert sorted([*pool.free._free, *holders]) == list(range(pool.size))
        assert 0 <= pool.room == pool.size - len(held)


def check_lanes(scheduler):
    policy, live = scheduler._policy, list(scheduler._live.values())
    assert policy._rows == Counter(s.request.caller for s in live if s.row >= 0)
    assert policy.waiting == sum(len(lane.waiting) for lane in policy._lanes.values())
    assert policy.waiting == sum(s.row < 0 for s in live)
    for key, lane in policy._lanes.items():
        own = [s for s in live if (s.request.priority, s.request.caller) == key]
        assert lane.running == {s for s in own if s.row >= 0}
        assert lane.waiting == [s for s in own if s.row < 0]
        assert lane.waiting_tokens == sum(s.known for s in lane.waiting)


def is_ahead(sequence, other):
    """Whatever either's caller has been served."""
    one, two = sequence.request, other.request
    same_lane = (one.priority, one.caller) == (two.priority, two.caller)
    return one.priority > two.priority or (same_lane and sequence.arrival < other.arrival)


class World:
    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        rows, encoder = chance.randint(1, 8), seed % 5 == 4
        self.memory = memory_of(start_token=9)
        if not encoder:
            window, states = chance.choice([0, 1, 3, 9, 9]), chance.random() < 0.4
            self.memory = memory_of(window, states, short_length=chance.choice([0, 0, 18]))
        self.slots = chance.choice([48, 64, 200])
        self.rows = rows
        self.step_tokens = rows + (26 if encoder else chance.choice([0, 5, 40]))
        drafter = chance.choice([None, Guesser(chance), Guesser(chance), drafts.NgramDrafter()])
        self.scheduler = new_scheduler(
            self.slots,
            rows,
            self.step_tokens,
            self.memory,
            window_slots=self.memory.window * chance.choice([2, 4, 30]),
            states=chance.choice([2, 5, 30]),
            prefix_cache=seed % 7 != 6,
            adapter_slots=chance.choice([1, 2]),
            speculation=drafter and drafts.Speculation(drafter, 3, min(9, self.step_tokens)),
        )
        self.priorities = chance.choice([[0], [0, 0, 0, 1, -1], [0, 1, 2, 3]])
        self.max_running = chance.choice([{"a": None}, {"a": None, "b": None}, {"a": None, "b": 1, "c": 2}])
        self.adapters = [None, *ADAPTERS] if seed % 4 == 3 and not encoder else [None]
        self.poison_rate = chance.choice([0, 0, 0.1])
        fault_rate = chance.choice([0, 0, 0.01])
        self.runner = FakeRunner(
            asynchronous=seed % 3 > 0,
            fails=lambda: chance.random() < fault_rate,
            done=self.device_is_done,
            before_step=self.check_step,
            mid_step=self.act,
            memory=self.memory,
        )
        self.engine = Engine(None, self.scheduler, self.runner)
        self.engine._deliver = self.receive
        self.stems = [[chance.randrange(5) for _ in range(20)] for _ in range(2)]
        self.to_come, self.requests, self.aborted, self.endings = 60, [], set(), {}
        self.tokens, self.scores, self.prompt_scores = defaultdict(list), defaultdict(list), defaultdict(list)
        self.seen = Counter()

    def act(self):
        chance = self.chance
        while self.to_come and chance.random() < 0.25:
            self.to_come -= 1
            stem = chance.choice(self.stems)[: chance.randint(0, 20)]
            own = [chance.randrange(5) for _ in range(chance.randint(not stem, 4))]
            request = Request(
                prompt=stem + own + [POISON] * (chance.random() < self.poison_rate),
                max_new_tokens=chance.choice([0, 1, 2, 8, 22, 22]),
                stop_ids=chance.choice([frozenset(), frozenset([0]), frozenset([7]), frozenset([7])]),
                logprobs=chance.random() < 0.3,
                prompt_logprobs=self.memory.start_token is None and chance.random() < 0.2,
                priority=chance.choice(self.priorities),
                caller=(caller := chance.choice(list(self.max_running))),
                max_running=self.max_running[caller],
                cache_salt=chance.choice(["", "", "", "other"]),
                adapter=chance.choice(self.adapters),
                constraint=Recorder() if chance.random() < 0.1 else None,
            )
            self.requests.append(request)
            self.engine.submit(request)
        if self.requests and chance.random() < 0.06:  # some of them have ended already
            self.aborted.add(request := chance.choice(self.requests[-8:]))
            self.engine.abort(request)

    def device_is_done(self):
        if not self.runner.asynchronous or self.chance.random() < 0.7:
            return True
        self.act()
        return False

    def check_step(self, step):
        sequences = step.decodes + [chunk.sequence for chunk in step.chunks]
        assert not any(sequence.request in self.endings for sequence in sequences)
        guessed = sum(map(len, step.drafts.values()))
        assert (
            len(step.decodes) + guessed + sum(end - start for _, start, end in step.chunks)
            <= self.step_tokens
        )
        assert all(end > sequence.encoded for sequence, _, end in step.chunks)
        self.check_order(step)
        check_ownership(self.scheduler, self.rows)
        for newcomer, _, cached in step.admitted:
            self.seen["hits on snapshots"] += bool(cached and self.scheduler._cache._rolling)
            self.seen["catching up"] += cached < newcomer.matched
            self.seen["adapters loaded"] += newcomer.loads_adapter
            self.seen["retries"] += not newcomer.trusts_cache

    def check_order(self, step):
        rows = Counter(sequence.request.caller for sequence in self.scheduler._running)
        assert all(rows[caller] <= most for caller, most in self.max_running.items() if most)
        priorities = [chunk.sequence.request.priority for chunk in step.chunks]
        assert priorities == sorted(priorities, reverse=True)
        waiting = [s for s in self.scheduler._live.values() if s.row < 0]
        for newcomer, _, _ in step.admitted:
            ahead = [s for s in waiting if is_ahead(s, newcomer) and not (s.awaits or s.request.max_running)]
            if ahead:  # Only small requests pass, and only until they add up to the one that waits.
                assert any(newcomer.known <= s.passed_by <= s.known for s in waiting)
            self.seen["passes"] += bool(ahead)

    def receive(self, report):
        assert not any(r in self.endings for r in (*report.tokens, *report.prompt_scores, *report.endings))
        for request, accepted in report.accepted.items():
            self.tokens[request] += accepted.tokens
            self.scores[request] += accepted.scores
            self.seen["drafts accepted"] += bool(accepted.tokens)
            self.seen["drafts cut with snapshots"] += bool(
                self.scheduler._cache._rolling and 0 < len(accepted.tokens) < accepted.drafted
            )
        for request, token in report.tokens.items():
            self.tokens[request].append(token)
        for request, score in report.scores.items():
            self.scores[request].append(score)
        for request, scores in report.prompt_scores.items():
            self.prompt_scores[request] += scores
        self.endings |= report.endings
        self.load = report.load
        self.seen["preemptions"] += len(report.preempted)
        self.seen["cache hits"] += sum(map(bool, report.admitted.values()))

    def run(self):
        for _ in range(20_000):
            self.act()
            self.engine._read_inbox(timeout=0)
            self.engine._step()
            assert self.runner.violations == []
            check_ownership(self.scheduler, self.rows)
            check_lanes(self.scheduler)
            if not self.to_come and self.scheduler.idle and self.engine._inbox.empty():
                self.engine._report()
                return
        pytest.fail("some request never ended")

    def check_answer(self, request):
        """It is what the request would have had alone, or the start of that if it was cut short."""
        prefix = request.prompt + [self.memory.start_token] * (self.memory.start_token is not None)
        tokens, scores = [], []
        while len(tokens) < request.max_new_tokens and not request.stop_ids.intersection(tokens):
            scores.append(score_of(prefix + tokens))
            tokens.append(next_token(prefix + tokens, 0 < self.memory.short_length < len(prefix + tokens)))
        prompt_scores = [score_of(request.prompt[: at + 1]) for at in range(1, len(request.prompt))]
        outcome = self.endings[request].outcome
        for found, expected in (
            (self.tokens[request], tokens),
            (self.scores[request], scores * request.logprobs),
            (self.prompt_scores[request], prompt_scores * request.prompt_logprobs),
        ):
            assert found == (
                expected[: len(found)] if outcome in (Outcome.ABORTED, Outcome.FAILED) else expected
            )
        if outcome is Outcome.ABORTED:
            assert request in self.aborted
        elif outcome is Outcome.FAILED:
            error = self.endings[request].error
            assert error.startswith("Fault") or (POISON in prefix and "NaN" in error)
        else:
            assert POISON not in prefix
            assert (outcome is Outcome.STOP_ID) == bool(request.stop_ids.intersection(tokens))
        self.seen[outcome] += 1


def test_every_request_ends_with_its_own_answer_and_every_slot_returns(monkeypatch, caplog):
    # Admission is hopeful and never learns, so that these short answers overflow the pool.
    monkeypatch.setattr(admission, "_FIRST_GUESS", 2)
    monkeypatch.setattr(admission, "_GAIN", 0)
    monkeypatch.setattr(policy, "_SMALL", 1)  # these prompts are all short
    monkeypatch.setattr("slotline.server.engine.engine._POLL_SECONDS", 0)
    monkeypatch.setattr(snapshots, "_LEAST_GAIN", 3)
    monkeypatch.setattr(snapshots, "_BEFORE_PROMPT_END", 2)
    caplog.set_level(logging.CRITICAL)
    seen, make_room = Counter(), snapshots.Snapshots.make_room

    def counting_evictions(self, pool, count):
        seen["snapshots evicted"] += len(pool.free) < count
        make_room(self, pool, count)

    monkeypatch.setattr(snapshots.Snapshots, "make_room", counting_evictions)
    cancel_decode = Cache.cancel_decode

    def counting_displacements(self, request):
        seen["decodes displaced"] += 1
        cancel_decode(self, request)

    monkeypatch.setattr(Cache, "cancel_decode", counting_displacements)
    for seed in range(280):
        print("seed", seed)
        world = World(seed)
        world.run()
        for request in world.requests:
            world.check_answer(request)
        assert (world.load.running, world.load.waiting, world.load.free_slots) == (0, 0, world.slots)
        seen.update(world.seen)
    events = ("preemptions", "cache hits", "hits on snapshots", "catching up", "snapshots evicted", "retries")
    more = ("adapters loaded", "passes", "decodes displaced", "drafts accepted", "drafts cut with snapshots")
    assert all(seen[event] >= 100 for event in (*Outcome, *events, *more)), seen

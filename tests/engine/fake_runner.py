"""A device in plain Python, which reads real batches.

A slot of any pool holds the whole prefix that it was computed from, so misuse shows.
"""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass

from slotline.server.engine.cache.cache import Cache
from slotline.server.engine.cache.pools import PoolSizes
from slotline.server.engine.request import Accepted, Score
from slotline.server.engine.runner.batch import HostBatch, lay_out
from slotline.server.engine.scheduler.scheduler import Scheduler
from slotline.server.engine.scheduler.step import StepResult
from slotline.server.engine.scheduler.step_sizes import StepSizes
from slotline.server.kernels.interface import POSITIONS, ROPE_POSITIONS, SLOTS, TOKENS
from slotline.server.models.memory import KeysAndValues, Memory, State

POISON = 6  # a token whose embedding is NaN
KV, WINDOWS, STATES = range(3)


def memory_of(window=0, states=False, **more):
    layers = (KeysAndValues(None), KeysAndValues(None, window), *[State((), ())] * states)
    return Memory(layers, **more)


DENSE = memory_of()


def new_scheduler(
    slots,
    rows,
    step_tokens,
    memory=DENSE,
    window_slots=0,
    states=0,
    prefix_cache=True,
    speculation=None,
    adapter_slots=0,
    experts=False,
):
    cache = Cache(memory, PoolSizes(slots, window_slots, states), step_tokens, prefix_cache, adapter_slots)
    return Scheduler(rows, StepSizes(step_tokens, experts), cache, speculation)


class Fault(Exception):
    pass


def next_token(prefix, long=False):
    """The model, with either RoPE table. Few different tokens make for many shared prefixes."""
    return zlib.crc32(bytes([*prefix, *[0] * long])) % 5


def score_of(prefix):
    return Score(float(zlib.crc32(bytes(prefix))), [])


@dataclass
class FakeLaunch:
    result: StepResult
    constrained: list
    failed: bool
    done: object

    def wait(self):
        while not self.done():
            pass


class FakeRunner:
    """`fails()` decides on faults, and `done()` whether the device has caught up. `mid_step()` may act."""

    def __init__(self, asynchronous, fails, done, before_step, mid_step=lambda: None, memory=DENSE):
        self.asynchronous = asynchronous
        self.violations = []  # the engine would take a raised AssertionError for a failed step
        self._fails, self._done, self._before_step = fails, done, before_step
        self._mid_step = mid_step
        self._declared = memory
        self._memory, self._tables, self._last_tokens = (
            {},
            {},
            {},
        )  # by (pool, slot), (pool, row, position), row
        self._adapters = {-1: None}  # by slot
        self._broken = False  # after a fault, all that is launched computes garbage until `recover`

    def thread_context(self):
        return nullcontext()

    def phase(self, name):
        return nullcontext()

    def while_computing(self, listen):
        self._listen = listen

    def recover(self, error):
        self._broken = False

    def forward(self, step):
        if self._fails():
            raise Fault("launching")
        self._broken = self._broken or self._fails()
        try:
            self._before_step(step)
            launch = self._forward(step)
            if not self.asynchronous:
                self._mid_step()
                self._listen()
            return launch
        except (AssertionError, KeyError) as violation:
            self.violations.append(violation)
            raise

    def _forward(self, step):
        sequences, batch = lay_out(step, self._declared)
        if batch.encoder is not None:
            self._compute([chunk.sequence for chunk in step.admitted], batch.encoder)
        prefixes, tokens = self._compute(sequences, HostBatch.unpack(batch.pack()))

        result = StepResult({})
        for sequence in step.decodes + step.completed:
            if draft := step.drafts.get(sequence):
                prefixes[sequence], tokens[sequence] = self._verify(sequence, draft, prefixes, tokens, result)
            result.tokens[sequence] = tokens[sequence]
            self._last_tokens[sequence.row] = max(0, tokens[sequence])
            result.scores[sequence] = score_of(prefixes[sequence])
        for sequence, start, end in step.scored:
            computed = next(chunk for chunk in step.chunks if chunk.sequence is sequence)
            assert computed.start <= start < end <= computed.end
            result.prompt_scores[sequence] = [
                score_of(sequence.tokens[: at + 2].tolist()) for at in range(start, end)
            ]
        constrained = [(s, prefixes[s]) for s in result.tokens if s.request.constraint]
        return FakeLaunch(result, constrained, self._broken, self._done)

    def _verify(self, sequence, draft, prefixes, tokens, result):
        prefix, accepted = prefixes[sequence][: -len(draft)], Accepted(len(draft), [], [])
        result.accepted[sequence], long = accepted, sequence.rope_offset > 0
        for guess in draft if tokens[sequence] >= 0 else ():
            if guess != next_token(prefix, long) or guess in sequence.request.stop_ids:
                break
            accepted.tokens.append(guess)
            accepted.scores.extend([score_of(prefix)] * sequence.request.logprobs)
            prefix = [*prefix, guess]
        return prefix, next_token(prefix, long) if tokens[sequence] >= 0 else -1

    def _compute(self, sequences, batch):
        """Returns each sequence's tokens up to the end of its span, and the one that follows them."""
        for table, row, first, slots in batch.prefixes:
            self._tables |= {(table, row, first + at): slot for at, slot in enumerate(slots.tolist())}
        self._adapters |= {slot: None if self._broken else words.tolist() for slot, words in batch.loads}
        columns, prefixes, tokens, written = iter(batch.inputs.T.tolist()), {}, {}, set()
        before = dict(self._memory) if batch.states.size else {}
        spans, runs = [], batch.states.T.tolist()
        for span, (sequence, count) in enumerate(zip(sequences, batch.spans.counts.tolist(), strict=True)):
            own = [next(columns) for _ in range(count)]
            start, row = own[0][POSITIONS], sequence.row
            # The host may not have seen a decode's input yet.
            inputs = [self._last_tokens[row] if c[TOKENS] < 0 else c[TOKENS] for c in own]
            prefix = prefixes[sequence] = [*sequence.tokens[:start], *inputs]
            assert len(prefix) == batch.spans.end_keys[span]
            key = sequence.request.cache_salt, own[0][ROPE_POSITIONS] - start, sequence.adapter
            slot = batch.adapters[span] if len(batch.adapters) else -1
            if not self._broken:
                assert self._adapters[slot] == (sequence.adapter and sequence.adapter.words.tolist())
            writes = []
            for column in own:
                for pool, slot in enumerate(column[SLOTS:]):
                    if slot >= 0:
                        self._tables[pool, row, column[POSITIONS]] = slot
                        writes.append(((pool, slot), column[POSITIONS]))
            reads = [((KV, self._tables[KV, row, at]), at) for at in range(len(prefix))]
            if window := self._declared.window:
                seen = range(max(0, start - window + 1), len(prefix))
                reads += [((WINDOWS, self._tables[WINDOWS, row, at]), at) for at in seen]
            found = []
            done, last = start, None
            while batch.states.size and done < len(prefix):
                length, read, write = runs.pop(0)
                assert (read < 0) == (done == 0)
                if last is None:  # No other span writes what it reads.
                    assert (STATES, read) not in written and read not in [run[2] for run in runs]
                    found = [(before[STATES, read], start - 1)] if start else []
                else:
                    assert read == last
                done, last = done + length, write
                writes.append(((STATES, write), done - 1))
            for place, at in writes:
                assert place not in written
                written.add(place)
                self._memory[place] = None if self._broken else (key, prefix[: at + 1])
            spans.append((sequence, key, reads, writes, found))

        # Attention reads only after all of a step's writes. Spans come after those that they depend on.
        for sequence, key, reads, writes, found in spans:
            prefix = prefixes[sequence]
            found += [(self._memory[place], at) for place, at in reads]
            assert self._broken or all(value in ("NaN", (key, prefix[: at + 1])) for value, at in found)
            tokens[sequence] = next_token(prefix, long=key[1] > 0)
            if POISON in prefix or any(value == "NaN" for value, _ in found):
                self._memory |= {place: "NaN" for place, _ in writes}  # its earlier tokens too
                tokens[sequence] = -1
        return prefixes, tokens

    def sample(self, launch):
        if self._fails():
            raise Fault("sampling")
        for sequence, prefix in launch.constrained:  # a mask must follow from every token before it
            guessed = (
                len(launch.result.accepted[sequence].tokens) if sequence in launch.result.accepted else 0
            )
            before = prefix[sequence.prompt_length : len(prefix) - guessed]
            if sequence.row >= 0 and sequence.request.constraint.seen != before:
                self.violations.append("a stale mask")

    def read(self, launch):
        if launch.failed:
            raise Fault("running")
        return launch.result

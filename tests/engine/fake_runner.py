"""A device in plain Python. A slot holds the whole prefix that it was computed from, so misuse shows."""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass

from slotline.server.engine.request import Score
from slotline.server.engine.scheduler.step import Chunk, StepResult


class Fault(Exception):
    pass


def next_token(prefix):
    """The model. Few different tokens make for many shared prefixes."""
    return zlib.crc32(bytes(prefix)) % 5


def score_of(prefix):
    return Score(float(zlib.crc32(bytes(prefix))), [])


@dataclass
class FakeLaunch:
    result: StepResult
    constrained: list
    failed: bool
    done: object


class FakeRunner:
    """`fails()` decides on faults, and `done()` whether the device has caught up. `mid_step()` may act."""

    def __init__(self, asynchronous, fails, done, before_step, mid_step=lambda: None):
        self.asynchronous = asynchronous
        self.violations = []  # the engine would take a raised AssertionError for a failed step
        self._fails, self._done, self._before_step = fails, done, before_step
        self._mid_step = mid_step
        self._memory, self._tables, self._last_tokens = {}, {}, {}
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
        for sequence, _, end in step.admitted:
            self._tables[sequence.row] = dict(enumerate(sequence.slots[:end]))
            self._last_tokens.pop(sequence.row, None)
        chunks = [Chunk(s, len(s.slots) - 1, len(s.slots)) for s in step.decodes] + step.chunks
        written = [slot for s, start, end in chunks for slot in s.slots[start:end]]
        assert len(set(written)) == len(written)

        prefixes = {}
        for sequence, start, end in chunks:
            table, salt = self._tables[sequence.row], sequence.request.cache_salt
            prefix = list(sequence.tokens[:end])
            if sequence in step.decodes:  # the host may not have seen its input yet
                prefix[start:] = [self._last_tokens[sequence.row]]
            assert len(prefix) == end
            for position in range(start, end):
                table[position] = sequence.slots[position]
                self._memory[table[position]] = None if self._broken else (salt, prefix[: position + 1])
            prefixes[sequence] = prefix
        for sequence, prefix in prefixes.items():  # attention reads only after all of a step's writes
            table, salt = self._tables[sequence.row], sequence.request.cache_salt
            assert self._broken or all(
                self._memory[table[at]] == (salt, prefix[: at + 1]) for at in range(len(prefix))
            )

        result = StepResult({})
        for sequence in step.decodes + step.completed:
            result.tokens[sequence] = self._last_tokens[sequence.row] = next_token(prefixes[sequence])
            result.scores[sequence] = score_of(prefixes[sequence])
        for sequence, start, end in step.scored:
            computed = next(chunk for chunk in step.chunks if chunk.sequence is sequence)
            assert computed.start <= start < end <= computed.end
            result.prompt_scores[sequence] = [
                score_of(sequence.tokens[: at + 2].tolist()) for at in range(start, end)
            ]
        constrained = [(s, prefixes[s]) for s in result.tokens if s.request.constraint]
        return FakeLaunch(result, constrained, self._broken, self._done)

    def sample(self, launch):
        if self._fails():
            raise Fault("sampling")
        for sequence, prefix in launch.constrained:  # a mask must follow from every token before it
            if sequence.row >= 0 and sequence.request.constraint.seen != prefix[sequence.prompt_length :]:
                self.violations.append("a stale mask")

    def read(self, launch):
        if launch.failed:
            raise Fault("running")
        return launch.result

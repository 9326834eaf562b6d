"""Lays a step out as a flat batch, in numpy arrays. A batch is plain data, and all that a rank needs."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ...kernels.interface import POSITIONS, ROPE_POSITIONS, ROWS, SLOTS, TOKENS, Ints, Spans
from ...models.memory import Memory
from ..scheduler.step import Chunk, Sequence, Step

# Reading a prefix once for a group costs a merge, which pays off from about this size.
_SHARED_KEYS = 256
_SHARED_ROWS = 4


class Prefix(NamedTuple):
    """Cached slots that a row starts with."""

    table: int
    row: int
    position: int  # of the first
    slots: Ints


@dataclass(frozen=True)
class HostBatch:
    """Decodes first, then chunks. Each is one span of neighbouring tokens."""

    inputs: Ints  # [SLOTS + tables, T], as `Kernels.feed` takes them
    spans: Spans
    states: Ints  # [2, spans]: the state that each reads (-1 for zeros) and writes; empty without states
    prefixes: list[Prefix] = field(default_factory=list)
    encoder: HostBatch | None = None  # the prompts that an encoder reads first

    def pack(self) -> Ints:
        """For a follower: the number of arrays, their lengths, then the arrays."""
        spans = self.spans
        arrays = [
            self.inputs.ravel(),
            np.concatenate((spans.rows, spans.counts, spans.first_keys, spans.end_keys)),
            np.array(spans.shared, np.int32).ravel(),
            self.states.ravel(),
            *(np.append(prefix[:3], prefix.slots) for prefix in self.prefixes),
        ]
        return np.concatenate(([len(arrays), *map(len, arrays)], *arrays), dtype=np.int32)

    @classmethod
    def unpack(cls, words: Ints) -> HostBatch:
        lengths, rest = np.split(words[1:], words[:1])
        inputs, columns, shared, states, *prefixes = np.split(rest, lengths.cumsum()[:-1])
        rows, counts, first_keys, end_keys = columns.reshape(4, -1)
        groups = [(first, count, keys) for first, count, keys in shared.reshape(-1, 3).tolist()]
        return cls(
            inputs.reshape(-1, counts.sum()),
            Spans(rows, counts, first_keys, end_keys, groups),
            states.reshape(2, -1),
            [Prefix(int(prefix[0]), int(prefix[1]), int(prefix[2]), prefix[3:]) for prefix in prefixes],
        )


def lay_out(step: Step, memory: Memory) -> tuple[list[Sequence], HostBatch]:
    """Also returns each span's sequence."""
    decodes, shared = _group_by_prefix(step.decodes)
    chunks = [Chunk(sequence, max(start, sequence.encoded), end) for sequence, start, end in step.chunks]
    sequences = decodes + [chunk.sequence for chunk in chunks]
    inputs, spans = _lay_out(decodes, chunks, memory, [s.encoded for s in sequences], shared)

    states = np.empty((2, 0), np.int32)
    if memory.has_states:
        states = np.array([(s.states[0], s.states[-1]) for s in sequences], np.int32).T
        states[0, spans.end_keys == spans.counts] = -1
    encoder = None
    if prompts := [Chunk(s, 0, s.encoded) for s, _, _ in step.admitted if s.encoded]:
        encoder = HostBatch(*_lay_out([], prompts, memory, [0] * len(prompts), []), states)
    prefixes = [prefix for chunk in step.admitted for prefix in _prefixes(chunk)]
    return sequences, HostBatch(inputs, spans, states, prefixes, encoder)


def _lay_out(
    decodes: list[Sequence],
    chunks: list[Chunk],
    memory: Memory,
    first_keys: list[int],
    shared: list[tuple[int, int, int]],
) -> tuple[Ints, Spans]:
    sequences = decodes + [chunk.sequence for chunk in chunks]
    rows = np.array([s.row for s in sequences], np.int32)
    counts = np.array([1] * len(decodes) + [chunk.end - chunk.start for chunk in chunks], np.int32)
    ends = np.array([s.computed for s in decodes] + [chunk.end for chunk in chunks], np.int32)
    offsets = counts.cumsum()

    inputs = np.empty((SLOTS + memory.tables, offsets[-1]), np.int32)
    inputs[TOKENS, : len(decodes)] = -1
    inputs[POSITIONS] = inputs[ROPE_POSITIONS] = np.arange(offsets[-1]) + (ends - offsets).repeat(counts)
    if memory.short_length:
        inputs[ROPE_POSITIONS] += np.repeat([s.rope_offset for s in sequences], counts)
    inputs[ROWS] = rows.repeat(counts)
    inputs[SLOTS, : len(decodes)] = [s.slots[-1] for s in decodes]
    if memory.window:
        inputs[SLOTS + 1, : len(decodes)] = [s.window[-1] for s in decodes]
    for (sequence, start, end), offset in zip(chunks, offsets[len(decodes) :].tolist(), strict=True):
        own = inputs[:, offset - (end - start) : offset]
        own[TOKENS] = sequence.tokens[start:end]
        own[SLOTS] = sequence.slots[start:end]
        own[SLOTS, : max(0, sequence.matched - start)] = -1  # the tree has these, and others read them
        if memory.window:
            own[SLOTS + 1] = sequence.window[start - end :]
    return inputs, Spans(rows, counts, np.array(first_keys, np.int32), ends, shared)


def _prefixes(cached: Chunk) -> list[Prefix]:
    sequence = cached.sequence
    window = sequence.window[: len(sequence.window) - (sequence.computed - cached.end)]
    found = ((0, sequence.slots[: sequence.matched]), (cached.end - len(window), window))
    return [
        Prefix(table, sequence.row, position, np.array(slots))
        for table, (position, slots) in enumerate(found)
        if slots
    ]


def _group_by_prefix(decodes: list[Sequence]) -> tuple[list[Sequence], list[tuple[int, int, int]]]:
    """Moves sequences that share a long prefix next to each other.

    Only the tree shares slots, and a path through it is unique: where two rows have the same slot, all
    their earlier slots are the same too.
    """
    by_slot: dict[int, list[Sequence]] = defaultdict(list)
    alone = []
    for sequence in decodes:
        if sequence.node.depth >= _SHARED_KEYS:
            by_slot[sequence.slots[_SHARED_KEYS - 1]].append(sequence)
        else:
            alone.append(sequence)
    grouped: list[Sequence] = []
    shared = []
    for group in by_slot.values():
        if len(group) < _SHARED_ROWS:
            alone += group
        else:
            shared.append((len(grouped), len(group), _common_slots(group)))
            grouped += group
    return grouped + alone, shared


def _common_slots(group: list[Sequence]) -> int:
    first = group[0].slots
    length = min(sequence.node.depth for sequence in group)
    for sequence in group:
        if sequence.slots[length - 1] != first[length - 1]:
            length = bisect_left(range(length), True, key=lambda at: sequence.slots[at] != first[at])
    return length

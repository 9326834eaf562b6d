"""Lays a step out as a flat batch, in numpy arrays. A batch is plain data, and all that a rank needs."""

from __future__ import annotations

from bisect import bisect_left
from collections import abc, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...kernels.interface import POSITIONS, ROPE_POSITIONS, ROWS, SLOTS, TOKENS, Ints, Spans
from ...models.memory import Memory
from ..scheduler.step import Chunk, Sequence, Step
from .pictures import Piece, lay_out_pictures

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
    # [3, runs]: the tokens of each run, the state that it reads (-1 for zeros) and the one that it writes.
    states: Ints = field(default_factory=lambda: np.empty((3, 0), np.int32))
    prefixes: list[Prefix] = field(default_factory=list)
    encoder: HostBatch | None = None  # the prompts that an encoder reads first
    adapters: Ints = field(default_factory=lambda: np.empty(0, np.int32))  # each span's slot, if any has one
    loads: list[tuple[int, Ints]] = field(default_factory=list)  # adapters to install first, by slot
    pictures: Ints = field(default_factory=lambda: np.empty((4, 0), np.int32))  # as pictures.py lays them out
    pieces: list[Piece] = field(default_factory=list)  # of those pictures, in order; followers get none

    def pack(self) -> Ints:
        """For a follower: the number of arrays, their lengths, then the arrays."""
        spans = self.spans
        arrays = [
            self.inputs.ravel(),
            np.concatenate((spans.rows, spans.counts, spans.first_keys, spans.end_keys)),
            np.array(spans.shared, np.int32).ravel(),
            self.states.ravel(),
            self.pictures.ravel(),
            self.adapters,
            np.array([slot for slot, _ in self.loads], np.int32),
            *(words for _, words in self.loads),
            *(np.append(prefix[:3], prefix.slots) for prefix in self.prefixes),
        ]
        return np.concatenate(([len(arrays), *map(len, arrays)], *arrays), dtype=np.int32)

    @classmethod
    def unpack(cls, words: Ints) -> HostBatch:
        lengths, rest = np.split(words[1:], words[:1])
        inputs, columns, shared, states, pictures, adapters, slots, *more = np.split(
            rest, lengths.cumsum()[:-1]
        )
        loads, prefixes = list(zip(slots.tolist(), more, strict=False)), more[len(slots) :]
        rows, counts, first_keys, end_keys = columns.reshape(4, -1)
        groups = [(first, count, keys) for first, count, keys in shared.reshape(-1, 3).tolist()]
        return cls(
            inputs.reshape(-1, counts.sum()),
            Spans(rows, counts, first_keys, end_keys, groups),
            states.reshape(3, -1),
            [Prefix(int(prefix[0]), int(prefix[1]), int(prefix[2]), prefix[3:]) for prefix in prefixes],
            adapters=adapters,
            loads=loads,
            pictures=pictures.reshape(4, -1),
        )


def lay_out(step: Step, memory: Memory) -> tuple[list[Sequence], HostBatch]:
    """Also returns each span's sequence."""
    drafts = step.drafts
    decodes, shared = (
        ([s for s in step.decodes if s not in drafts], []) if drafts else _group_by_prefix(step.decodes)
    )
    chunks = [Chunk(sequence, max(start, sequence.encoded), end) for sequence, start, end in step.chunks]
    tokens: list[abc.Sequence[int]] = [sequence.tokens[start:end] for sequence, start, end in chunks]
    for sequence, draft in drafts.items():
        chunks.append(Chunk(sequence, sequence.computed - len(draft) - 1, sequence.computed))
        tokens.append([-1, *draft])
    sequences = decodes + [chunk.sequence for chunk in chunks]
    inputs, spans = _lay_out(decodes, chunks, tokens, memory, [s.encoded for s in sequences], shared)

    states = _states(sequences if memory.has_states else [], spans, drafts)
    encoder = None
    if prompts := [Chunk(s, 0, s.encoded) for s, _, _ in step.admitted if s.encoded]:
        encoder = lay_out_chunks(prompts, [s.tokens[:end] for s, _, end in prompts], memory)
    prefixes = [prefix for chunk in step.admitted for prefix in _prefixes(chunk)]
    slots = [sequence.adapter_slot for sequence in sequences]
    adapters = np.array(slots if max(slots) >= 0 else [], np.int32)
    loads = [(s.adapter_slot, s.adapter.words) for s, _, _ in step.admitted if s.adapter and s.loads_adapter]
    batch = HostBatch(inputs, spans, states, prefixes, encoder, adapters, loads)
    return sequences, _with_pictures(batch, sequences)


def lay_out_chunks(chunks: list[Chunk], tokens: list[abc.Sequence[int]], memory: Memory) -> HostBatch:
    """For a pass beside the step's own, with these tokens for each chunk."""
    batch = HostBatch(*_lay_out([], chunks, tokens, memory, [0] * len(chunks), []))
    return _with_pictures(batch, [chunk.sequence for chunk in chunks])


def shifts_of(sequences: list[Sequence], spans: Spans) -> dict[Sequence, int]:
    """Added to one of its sequence's positions, each gives that token's place in the batch."""
    return dict(zip(sequences, (spans.counts.cumsum() - spans.end_keys).tolist(), strict=True))


def _with_pictures(batch: HostBatch, sequences: list[Sequence]) -> HostBatch:
    if not any(sequence.pictures for sequence in sequences):
        return batch
    pictures, pieces = lay_out_pictures(sequences, batch.spans.counts, batch.inputs)
    return replace(batch, pictures=pictures, pieces=pieces)


def _states(sequences: list[Sequence], spans: Spans, drafts: abc.Container[Sequence]) -> Ints:
    """A state cannot be rolled back, so each token of a draft is a run that leaves one of its own."""
    runs: list[tuple[int, int, int]] = []
    for sequence, count, end in zip(sequences, spans.counts.tolist(), spans.end_keys.tolist(), strict=False):
        held = sequence.states
        if sequence in drafts:
            runs += [(1, read, write) for read, write in zip(held[:1] + held[:-1], held, strict=True)]
        else:
            runs.append((count, held[0] if end > count else -1, held[-1]))
    return np.array(runs, np.int32).reshape(-1, 3).T


def _lay_out(
    decodes: list[Sequence],
    chunks: list[Chunk],
    tokens: list[abc.Sequence[int]],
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
    for (sequence, start, end), ids, offset in zip(
        chunks, tokens, offsets[len(decodes) :].tolist(), strict=True
    ):
        own = inputs[:, offset - (end - start) : offset]
        own[TOKENS] = ids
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

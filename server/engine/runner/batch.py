"""Lays a step out as a flat batch, in numpy arrays."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...kernels.interface import Ints, Spans
from ..scheduler.step import Chunk, Sequence

# Reading a prefix once for a group costs a merge, which pays off from about this size.
_SHARED_KEYS = 256
_SHARED_ROWS = 4


@dataclass(frozen=True)
class Layout:
    """Decodes first, then chunks. Each is one span of neighbouring tokens."""

    sequences: list[Sequence]  # by span
    inputs: Ints  # [4, T]: token ids, positions, slots, rows
    spans: Spans


def lay_out_decoder(decodes: list[Sequence], chunks: list[Chunk]) -> Layout:
    chunks = [Chunk(sequence, max(start, sequence.encoded), end) for sequence, start, end in chunks]
    decodes, shared = _group_by_prefix(decodes)
    first_keys = [s.encoded for s in decodes] + [chunk.sequence.encoded for chunk in chunks]
    return _lay_out(decodes, chunks, first_keys, shared)


def lay_out_encoder(sequences: list[Sequence]) -> Layout:
    return _lay_out([], [Chunk(s, 0, s.encoded) for s in sequences], [0] * len(sequences), [])


def _lay_out(
    decodes: list[Sequence], chunks: list[Chunk], first_keys: list[int], shared: list[tuple[int, int, int]]
) -> Layout:
    sequences = decodes + [chunk.sequence for chunk in chunks]
    rows = np.array([s.row for s in sequences], np.int32)
    counts = np.array([1] * len(decodes) + [chunk.end - chunk.start for chunk in chunks], np.int32)
    ends = np.array([len(s.slots) for s in decodes] + [chunk.end for chunk in chunks], np.int32)
    offsets = counts.cumsum()

    inputs = np.empty((4, counts.sum()), np.int32)
    inputs[0, : len(decodes)] = -1
    inputs[1] = np.arange(inputs.shape[1]) + (ends - offsets).repeat(counts)
    inputs[2, : len(decodes)] = [s.slots[-1] for s in decodes]
    inputs[3] = rows.repeat(counts)
    for (sequence, start, end), offset in zip(chunks, offsets[len(decodes) :].tolist(), strict=True):
        inputs[0, offset - (end - start) : offset] = sequence.tokens[start:end]
        inputs[2, offset - (end - start) : offset] = sequence.slots[start:end]
    return Layout(sequences, inputs, Spans(rows, counts, np.array(first_keys, np.int32), ends, shared))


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

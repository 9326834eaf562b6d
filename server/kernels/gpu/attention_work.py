"""Cuts a step's attention into work items, on the host. Each item runs once for every KV head.

A **split** is one token and a range of its keys. A **tile** is many neighbouring tokens and a range of keys
that they all have: a piece of a prompt, or a prefix that several rows share. A token whose keys are in
several items gets a **part** from each, and its last split to finish merges them.

The packed form is: the number of splits, the number of tiles, the splits, the tiles, then the first part of
each token that has splits.
"""

import numpy as np

from ..interface import Heads, Ints, Spans
from . import launch

ITEM_WORDS = 8
# A split: token, row, first key, end key, its part, the token's first part, its parts, its splits.
# A tile: first token, tokens, row, first key, end key, its part counted from each token's first (or -1).

SPLITS_ONLY = 16  # batches up to this size save the launch of the tile kernel
TILE_ROWS = 256  # (token, query head) pairs for one KV head; the kernel may share them out among programs
_KEY_STEP = 64  # no range of keys is cut finer than this
_WAVES = 2  # splits that each multiprocessor should get, for the memory system to stay full


def tile_tokens(heads: Heads) -> int:
    return TILE_ROWS // (heads.query // heads.kv)


def wanted_splits(heads: Heads) -> int:
    return -(-_WAVES * launch.card().multiprocessors // heads.kv)


def _wanted_tiles(heads: Heads) -> int:
    """For a shared prefix. Each usually runs as two programs."""
    return max(1, launch.card().multiprocessors // (2 * heads.kv))


def most_parts(heads: Heads, size: int) -> int:
    return 2 * size + wanted_splits(heads) + _wanted_tiles(heads) * tile_tokens(heads)


def packed_spans_limit(heads: Heads, size: int) -> int:
    # A token is in one split or one tile, or in a split and a shared tile; cutting adds the wanted counts.
    words = 2 + ITEM_WORDS * (2 * size + wanted_splits(heads) + _wanted_tiles(heads)) + size
    return words + -words % 4


def pack_spans(spans: Spans, heads: Heads, size: int) -> Ints:
    if size <= SPLITS_ONLY:
        rows, first_keys, end_keys = (
            a.repeat(spans.counts) for a in (spans.rows, spans.first_keys, spans.end_keys)
        )
        splits, _ = _split(rows, first_keys, end_keys, 0, heads)
        return np.concatenate(([len(splits), 0], splits.ravel()), dtype=np.int32)

    # The one-token spans at the front are the decodes.
    single = int(np.append(spans.counts > 1, True).argmax())
    first_keys, shared_parts = spans.first_keys[:single].copy(), np.zeros(single, np.int32)
    tiles = _shared_tiles(spans, heads, first_keys, shared_parts) + _prompt_tiles(spans, single, heads)
    splits, first_parts = _split(
        spans.rows[:single], first_keys, spans.end_keys[:single], shared_parts, heads
    )
    tile_words = np.array(tiles, np.int32).ravel()
    return np.concatenate(
        ([len(splits), len(tiles)], splits.ravel(), tile_words, first_parts), dtype=np.int32
    )


def _split(
    rows: Ints, first_keys: Ints, end_keys: Ints, shared_parts: Ints | int, heads: Heads
) -> tuple[Ints, Ints]:
    lengths = end_keys - first_keys
    longest = max(_KEY_STEP, -(-int(lengths.sum()) // wanted_splits(heads)))
    step = _round_up(-(-lengths // -(-lengths // longest)))  # equal pieces, in whole key blocks
    counts = -(-lengths // step)
    parts = counts + shared_parts
    ends = parts.cumsum(dtype=np.int32)
    tokens = np.arange(len(rows))
    columns = (tokens, rows, first_keys, end_keys, ends - counts, ends - parts, parts, counts)
    splits = np.array(columns, np.int32).T.repeat(counts, axis=0)
    nth, step = np.arange(len(splits)) - (counts.cumsum() - counts).repeat(counts), step.repeat(counts)
    splits[:, 2] += nth * step
    splits[:, 3] = np.minimum(splits[:, 3], splits[:, 2] + step)
    splits[:, 4] += nth
    # Longest first, so that the kernel does not end with a few multiprocessors still at work.
    return splits[np.argsort(splits[:, 2] - splits[:, 3])], ends - parts


def _round_up(keys: Ints) -> Ints:
    return keys + -keys % _KEY_STEP


def _shared_tiles(spans: Spans, heads: Heads, first_keys: Ints, shared_parts: Ints) -> list[tuple[int, ...]]:
    """Also takes the shared keys out of `first_keys`, and counts their parts in `shared_parts`."""
    per_tile = tile_tokens(heads)
    work = sum(-(-count // per_tile) * keys for _, count, keys in spans.shared)
    step = _KEY_STEP * -(-work // (_wanted_tiles(heads) * _KEY_STEP))
    tiles: list[tuple[int, ...]] = []
    for first, count, keys in spans.shared:
        end, starts = first + count, range(0, keys, step)
        first_keys[first:end], shared_parts[first:end] = keys, len(starts)
        tiles += [
            (token, min(per_tile, end - token), spans.rows[first], start, min(keys, start + step), part, 0, 0)
            for token in range(first, end, per_tile)
            for part, start in enumerate(starts)
        ]
    return tiles


def _prompt_tiles(spans: Spans, single: int, heads: Heads) -> list[tuple[int, ...]]:
    per_tile = tile_tokens(heads)
    by_work = []
    end = single
    columns = (spans.rows, spans.counts, spans.first_keys, spans.end_keys)
    for row, count, first_key, end_key in zip(*(column[single:].tolist() for column in columns), strict=True):
        end += count
        for token in range(end - count, end, per_tile):
            causal_keys = end_key - first_key - (end - token)
            by_work.append(
                (causal_keys, (token, min(per_tile, end - token), row, first_key, end_key, -1, 0, 0))
            )
    return [tile for _, tile in sorted(by_work, reverse=True)]

"""Cuts a step's attention into work items, on the host. Each item runs once for every KV head.

A **split** is one token, or a few of one row, and a range of their keys. A **tile** is many neighbouring
tokens and a range of keys that they all have: a piece of a prompt, or a prefix that several rows share. A
token whose keys are in several items gets a **part** from each. Its last split to finish merges them, except
in a short batch, where one warp would take longer over that than another kernel does.

The packed form is: the number of splits, the number of tiles, the splits, the tiles, then each token's first
part. In a short batch, each token's number of parts follows.
"""

from functools import lru_cache

import numpy as np

from ..interface import Heads, Ints, Spans
from . import launch

ITEM_WORDS = 9
# A split: first token, row, first key, end key, its part, that token's first part, its parts, its splits, and
# the tokens. Each further token's parts follow those of the one before.
# A tile: first token, tokens, row, first key, end key, its part counted from each token's first (or -1).

SPLITS_ONLY = 16  # batches up to this size save the launch of the tile kernel
SHORT_BATCH = 32  # up to this size, spans as short as a draft are splits too, or few programs would have work
SPLIT_ROWS = 16  # the least that a matrix instruction takes
TILE_ROWS = 256  # (token, query head) pairs for one KV head; the kernel may share them out among programs
_KEY_STEP, _SHORT_KEY_STEP = 64, 32  # no range of keys is cut finer than this
_WAVES, _SHORT_WAVES = 2, 4  # splits that each multiprocessor should get, for the memory system to stay full


def tile_tokens(heads: Heads) -> int:
    return TILE_ROWS // (heads.query // heads.kv)


def is_short(heads: Heads, size: int) -> bool:
    """Latent attention, which has one KV head, has no kernels for a short batch."""
    return size <= SHORT_BATCH and heads.kv > 1


def split_tokens(heads: Heads, size: int) -> int:
    """As many as fill rows that would be idle."""
    return max(1, SPLIT_ROWS // (heads.query // heads.kv)) if size > 1 and is_short(heads, size) else 1


def most_in_splits(size: int, rows: int) -> int:
    return min(size, max(rows, SHORT_BATCH))


def wanted_splits(heads: Heads, size: int) -> int:
    """A short batch's programs look less far ahead, so it takes more of them."""
    waves = _SHORT_WAVES if is_short(heads, size) else _WAVES
    return -(-waves * launch.card().multiprocessors // heads.kv)


def most_splits(heads: Heads, size: int) -> int:
    """That cutting adds. A short batch may have drafts, which take twice as many."""
    return wanted_splits(heads, size) * (2 if size > 1 and is_short(heads, size) else 1)


def _wanted_tiles(heads: Heads) -> int:
    """For a shared prefix. Each usually runs as two programs."""
    return max(1, launch.card().multiprocessors // (2 * heads.kv))


def most_parts(heads: Heads, size: int, rows: int) -> int:
    """For a batch of this size, with so many rows."""
    cut = most_splits(heads, size) * split_tokens(heads, size) + _wanted_tiles(heads) * tile_tokens(heads)
    return 2 * most_in_splits(size, rows) + cut


def packed_spans_limit(heads: Heads, size: int) -> int:
    # A token is in one split or one tile, or in a split and a shared tile; cutting adds the wanted counts.
    words = 2 + ITEM_WORDS * (2 * size + most_splits(heads, size) + _wanted_tiles(heads)) + 2 * size
    return words + -words % 4


def pack_spans(spans: Spans, heads: Heads, size: int, causal: bool) -> Ints:
    columns = (spans.counts, spans.rows, spans.first_keys, spans.end_keys)
    wanted = wanted_splits(heads, size)
    if size <= SPLITS_ONLY or (
        size <= SHORT_BATCH and spans.counts.max() <= SPLITS_ONLY and not spans.shared
    ):
        table = np.array(columns, np.int32)
        if causal and is_short(heads, size):  # A split stops at its tokens anyway, so many steps are alike.
            table[3] += (spans.first_keys - spans.end_keys) % _SHORT_KEY_STEP
        return _pack_splits(table.tobytes(), wanted, heads, size)
    single = int(np.append(spans.counts > 1, True).argmax())  # The one-token spans at the front are decodes.
    tokens, rows, first_keys, end_keys = (column[:single].copy() for column in columns)
    shared_parts = np.zeros_like(rows)
    tiles = _shared_tiles(spans, heads, first_keys, shared_parts) + _prompt_tiles(spans, single, heads)
    splits, parts = _split(tokens, rows, first_keys, end_keys, shared_parts, wanted, is_short(heads, size))
    return _pack(splits, parts, tiles, heads, size)


@lru_cache(maxsize=32)  # After a step with drafts, the device waits for this.
def _pack_splits(table: bytes, wanted: int, heads: Heads, size: int) -> Ints:
    columns, most = np.frombuffer(table, np.int32).reshape(4, -1), split_tokens(heads, size)
    pieces = -(-columns[0] // most)
    counts, rows, first_keys, end_keys = columns.repeat(pieces, axis=1)
    tokens, short = np.minimum(most, counts - most * _places(pieces)), is_short(heads, size)
    if len(rows) > len(pieces):  # A span's pieces read the same keys, which keeps the memory half as busy.
        wanted = most_splits(heads, size)
    splits, parts = _split(tokens, rows, first_keys, end_keys, np.zeros_like(rows), wanted, short)
    return _pack(splits, parts, [], heads, size)


def _pack(splits: Ints, parts: Ints, tiles: list[tuple[int, ...]], heads: Heads, size: int) -> Ints:
    tile_words, by_token = np.zeros((len(tiles), ITEM_WORDS), np.int32), np.zeros((2, size), np.int32)
    tile_words[:, :6] = np.reshape(tiles, (-1, 6))
    by_token[:, : len(parts)] = parts.cumsum() - parts, parts
    ending = by_token.ravel() if is_short(heads, size) else by_token[0, : len(parts)]
    return np.concatenate(
        ([len(splits), len(tiles)], splits.ravel(), tile_words.ravel(), ending), dtype=np.int32
    )


def _split(
    tokens: Ints, rows: Ints, first_keys: Ints, end_keys: Ints, shared_parts: Ints, wanted: int, short: bool
) -> tuple[Ints, Ints]:
    """For runs of so many tokens. Also returns each token's number of parts."""
    lengths, finest = end_keys - first_keys, _SHORT_KEY_STEP if short else _KEY_STEP
    longest = max(finest, -(-int(lengths.sum()) // wanted))
    step = -(-lengths // -(-lengths // longest))
    step += -step % finest  # equal pieces, in whole key blocks
    counts = -(-lengths // step)
    parts = counts + shared_parts
    firsts = (parts * tokens).cumsum(dtype=np.int32) - parts * tokens
    columns = (tokens.cumsum() - tokens, rows, first_keys, end_keys, firsts + shared_parts, firsts)
    splits = np.array((*columns, parts, counts, tokens), np.int32).T.repeat(counts, axis=0)
    nth, step = _places(counts), step.repeat(counts)
    splits[:, 2] += nth * step
    splits[:, 3] = np.minimum(splits[:, 3], splits[:, 2] + step)
    splits[:, 4] += nth
    # Longest first, so that the kernel does not end with a few multiprocessors still at work.
    return splits[np.argsort(splits[:, 2] - splits[:, 3])], parts.repeat(tokens)


def _places(counts: Ints) -> Ints:
    """0 to count - 1, for each count in turn."""
    starts: Ints = counts.cumsum(dtype=np.int32) - counts
    return np.arange(counts.sum(), dtype=np.int32) - starts.repeat(counts)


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
            (token, min(per_tile, end - token), spans.rows[first], start, min(keys, start + step), part)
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
            by_work.append((causal_keys, (token, min(per_tile, end - token), row, first_key, end_key, -1)))
    return [tile for _, tile in sorted(by_work, reverse=True)]

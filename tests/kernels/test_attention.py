"""Attention against its reference, over shuffled slots in a pool that is otherwise NaN."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from slotline.server.kernels import reference
from slotline.server.kernels.interface import Heads, Scoring, Spans

from .conftest import Target, exact

# (queries, keys) of each sequence
MIXED = [(1, 1), (1, 300), (1, 65), (37, 37), (1, 17), (9, 200)]
FEW = [(1, 700), (3, 3), (2, 140)]


def compare(
    gpu, target, heads, sequences, scoring=None, causal=True, first_key=0, shared=(), first_slot=0, kv=None
):
    counts, ends = np.array(sequences, np.int32).T
    used, tokens = int(ends.sum()), int(counts.sum())
    order = torch.randperm(2 * used)[:used].int()
    table = torch.full(
        (len(sequences), int(ends.max())), 2**30, dtype=torch.int32
    )  # nothing may follow these
    for row, slots in enumerate(order.split(ends.tolist())):
        table[row, : len(slots)] = slots
    for first, count, keys in shared:
        table[first : first + count, :keys] = table[first, :keys].clone()
    cache = torch.empty(
        2, first_slot + 2 * used, heads.kv, heads.size, dtype=target.dtype, device=target.device
    )
    cache.fill_(torch.nan)[:, first_slot + order] = target.random(2, used, heads.kv, heads.size)
    cache = cache.to(kv or target.dtype)
    spans = Spans(
        np.arange(len(ends), dtype=np.int32), counts, np.full_like(ends, first_key), ends, list(shared)
    )
    positions = torch.cat([torch.arange(end - count, end) for count, end in sequences]).int()
    size = tokens + 2  # padding, as in a graph
    queries = target.random(size, heads.query, heads.size, scale=2)
    scoring = scoring or Scoring(heads.size**-0.5)

    reference_plan = reference.plan_attention(
        torch.from_numpy(reference.pack_spans(spans, heads, tokens, causal)), table, positions, heads, causal
    )
    reference_scoring = replace(
        scoring,
        slopes=exact(scoring.slopes),
        distance_bias=exact(scoring.distance_bias),
        sinks=exact(scoring.sinks),
    )
    expected = reference.attend(
        exact(queries[:tokens]), exact(cache[:, first_slot:]), reference_plan, reference_scoring
    )

    packed, padded = (
        target.ints(gpu.pack_spans(spans, heads, size, causal)),
        target.ints([*positions.tolist(), 0, 0]),
    )
    plan = gpu.plan_attention(packed, target.ints(table + first_slot), padded, heads, causal)
    for _ in range(1 if target.device == "cpu" else 3):  # layers share a plan
        plan.parts.fill_(torch.nan)
        target.check(gpu.attend(queries, cache, plan, scoring)[:tokens], expected)
    assert not plan.arrivals.any()


@pytest.mark.parametrize("size", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("group", [1, 3, 4, 7, 32])
def test_shapes(gpu, target, group, size):
    if target.device == "cpu" and (group, size) not in [(1, 80), (3, 64), (4, 128), (7, 96), (32, 256)]:
        pytest.skip("the interpreter is slow: it takes each group and each size once")
    kv_heads = 1 if target.device == "cpu" and group > 3 else 2
    compare(gpu, target, Heads(group * kv_heads, kv_heads, size), MIXED)


@pytest.mark.parametrize("causal", [True, False])
def test_a_small_batch_has_only_splits(gpu, target, causal):
    compare(gpu, target, Heads(6, 2, 64), FEW, causal=causal)


def test_steps_that_share_their_work_items_each_read_their_own_keys(gpu, target):
    for keys in (65, 66, 96, 97):
        compare(gpu, target, Heads(8, 2, 64), [(5, keys)], first_key=keys % 2)


@pytest.mark.parametrize("window", [0, 70])
def test_drafts_share_their_splits(gpu, target, window):
    scoring = Scoring(0.2, window=window, sinks=torch.arange(6.0, device=target.device))
    compare(gpu, target, Heads(6, 2, 64), [(1, 40), (5, 193), (7, 450), (6, 6), (2, 33)], scoring)


def test_more_parts_than_one_merge_reads(gpu, target):
    compare(gpu, target, Heads(16, 1, 128), [(1, 900)])


@pytest.mark.parametrize(("keys", "size"), [(500, 16), (550, 80), (2200, 16)])
def test_a_short_batch_merges_16_18_and_69_parts(gpu, target, monkeypatch, keys, size):
    card = replace(gpu.launch.card(), multiprocessors=132)
    monkeypatch.setattr(gpu.launch, "card", lambda: card)
    compare(gpu, target, Heads(2, 2, size), [(1, keys)])


@pytest.mark.parametrize("kind", ["window", "softcap", "slopes", "distance-bias", "encoder"])
def test_scoring(gpu, target, kind):
    bias = torch.randn(3, 41, device=target.device)
    scoring = {
        "window": Scoring(0.2, window=21),
        "softcap": Scoring(0.2, softcap=2.0, window=150),
        "slopes": Scoring(0.2, slopes=torch.tensor([0.5, 0.03, 0.004], device=target.device)),
    }.get(kind, Scoring(0.2, distance_bias=bias))
    compare(gpu, target, Heads(3, 1, 24), MIXED, scoring, causal=kind != "encoder")


def test_a_sink_counts_once_however_many_parts_a_token_has(gpu, target):
    scoring = Scoring(0.2, sinks=torch.tensor([9.0, -3.0, 6.0], device=target.device))
    sequences = [(1, 140), (1, 290), (1, 3), (1, 400), (20, 90)]
    compare(gpu, target, Heads(3, 1, 24), sequences, scoring, shared=[(0, 2, 130)])


def test_early_keys_that_outscore_the_latest_beyond_float32(gpu, target):
    slopes = torch.tensor([-0.25, -0.1, 0.0], device=target.device)  # e^100 is infinite
    compare(gpu, target, Heads(3, 1, 64), [(1, 31), (20, 400)], Scoring(0.2, slopes=slopes))


def test_keys_that_start_late(gpu, target):
    compare(gpu, target, Heads(3, 1, 64), [(1, 31), (1, 300), (20, 50), (9, 200)], first_key=30)


@pytest.mark.parametrize("window", [0, 100])
def test_shared_prefixes(gpu, target, window):
    sequences = [(1, 301 + 9 * i) for i in range(11)] + [(1, 700), (1, 258), (1, 259), (1, 5), (6, 9)]
    scoring = Scoring(0.2, window=window)
    compare(gpu, target, Heads(16, 1, 32), sequences, scoring, shared=[(0, 10, 300), (11, 3, 257)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_pool_past_two_to_the_31_elements(gpu, dtype):
    target, first_slot = Target("cuda", dtype), 2**31 // 256 + 1000
    compare(gpu, target, Heads(8, 2, 128), MIXED, first_slot=first_slot)
    cache = torch.zeros(2, first_slot + 1, 2, 128, dtype=dtype, device="cuda")
    qkv = target.random(1, 12 * 128)
    gpu.rotate_and_store(qkv, cache, target.ints([0]), target.ints([first_slot]))
    assert torch.equal(cache[:, first_slot].flatten(), qkv[0, 8 * 128 :])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_more_items_than_programs(gpu, dtype):
    sequences = [(1, 1 + 7 * i % 190) for i in range(400)] + [(1, 5000), (1700, 2500)] + [(2, 5)] * 100
    compare(gpu, Target("cuda", dtype), Heads(32, 8, 64), sequences)


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    heads=st.sampled_from([Heads(32, 8, 128), Heads(3, 3, 64), Heads(71, 1, 64), Heads(16, 8, 256)]),
    groups=st.lists(
        st.tuples(st.integers(1, 80), st.integers(0, 100_000), st.integers(1, 50_000)), max_size=6
    ),
    chunks=st.lists(st.integers(1, 300), min_size=1, max_size=30) | st.lists(st.integers(1, 9), min_size=1),
    before=st.sampled_from([0, 100, 50_000]),
)
def test_work_always_fits_its_buffers(gpu, heads, groups, chunks, before):
    from slotline.server.kernels.gpu import attention_work

    if not torch.cuda.is_available():
        gpu.launch.card = lambda: gpu.launch.Card(132, 227 << 10, 90)  # the fixture restores it
    shared, ends = [], []
    for count, keys, own in groups:
        if keys:
            shared.append((len(ends), count, keys))
        ends += [keys + 1 + own * i // count for i in range(count)]
    counts = np.array([1] * len(ends) + chunks, np.int32)
    ends = np.array(ends + [before + chunk for chunk in chunks], np.int32)
    size = int(counts.sum())
    packed = gpu.pack_spans(
        Spans(np.zeros_like(ends), counts, np.zeros_like(ends), ends, shared), heads, size, True
    )
    assert len(packed) <= gpu.packed_spans_limit(heads, size)
    splits = packed[2 : 2 + 9 * packed[0]].reshape(-1, 9)
    assert (splits[:, 2] < splits[:, 3]).all()
    last_parts = splits[:, 4] + (splits[:, 8] - 1) * splits[:, 6]
    assert (last_parts < attention_work.most_parts(heads, size, len(ends))).all()

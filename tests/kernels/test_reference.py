"""The reference kernels' shortcuts for a CPU, against plain definitions in float32."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from slotline.server.kernels import reference
from slotline.server.kernels.interface import Heads, Norm, Scoring, Spans
from slotline.server.kernels.quantized import FP8
from slotline.server.kernels.reference import dot_product, gemm

from .conftest import Target, exact

BFLOAT16 = Target("cpu", torch.bfloat16)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def cpu(request):
    return Target("cpu", request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("kind", ["rms", "float32-weight", "centered"])
def test_norm(cpu, count, kind):
    x, weight = cpu.random(count, 72, scale=300) + 100, 1 + cpu.random(72, scale=0.3)
    if kind == "centered":
        norm = Norm(weight, 1e4, cpu.random(72), centered=True)
        expected = F.layer_norm(exact(x), (72,), exact(weight), exact(norm.bias), norm.eps)
    else:
        norm = Norm(weight if kind == "rms" else exact(weight), 1e4)
        expected = F.rms_norm(exact(x), (72,), exact(weight), norm.eps)
    before = x.clone()
    cpu.check(reference.norm(x, norm), expected)
    assert torch.equal(x, before)


@pytest.mark.parametrize("count", [1, 3, 70])
def test_a_prepared_weight(cpu, count):
    x, weight, bias = cpu.random(count, 75), cpu.random(37, 75), cpu.random(37)
    cpu.check(
        reference.linear(x, reference.prepare(weight), bias), F.linear(exact(x), exact(weight), exact(bias))
    )


def test_a_torch_without_the_packing_operators_keeps_plain_weights(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    assert not gemm._can_pack.__wrapped__()


@pytest.mark.parametrize("pairs", [8, 3])
def test_rotary(cpu, pairs):
    qkv, cache = cpu.random(4, 8 * 16)[1:], cpu.random(2, 9, 2, 16)
    positions, slots, angles = cpu.ints([5, 0, 2]), cpu.ints([8, 0, 3]), torch.randn(6, pairs)
    heads, expected_cache = exact(qkv).view(3, 8, 16), exact(cache)
    a, b = heads[:, :6, :pairs], heads[:, :6, pairs : 2 * pairs]
    turned = torch.complex(a, b) * (1j * angles[positions, None]).exp()
    a[:], b[:] = turned.real, turned.imag
    expected_cache[0, slots], expected_cache[1, slots] = heads[:, 4:6], heads[:, 6:]

    table = torch.cat((angles.cos(), angles.sin()), dim=1)
    cpu.check(reference.rotate_and_store(qkv, cache, positions, slots, table), heads[:, :4])
    cpu.check(cache.flatten(0, 1), expected_cache.flatten(0, 1))


def compare_attention(cpu, sequences, scoring, *, causal=True, shuffled=False, kv=None, query_scale=2):
    """`sequences` are (queries, keys). The pool is a later layer's, and NaN where they do not lie."""
    counts, ends = np.array(sequences, np.int32).T
    used = int(ends.sum())
    slots = 3 + (torch.randperm(used) if shuffled else torch.arange(used)).int()
    rows = slots.split(ends.tolist())
    cache = torch.full((2, 2, used + 9, 2, 16), torch.nan, dtype=cpu.dtype)
    cache[1][:, slots] = cpu.random(2, used, 2, 16)
    cache, queries = cache.to(kv or cpu.dtype)[1], cpu.random(counts.sum(), 6, 16, scale=query_scale)
    positions = [torch.arange(end - count, end).int() for count, end in sequences]

    expected = []
    for q, row, own in zip(exact(queries).split(counts.tolist()), rows, positions, strict=True):
        k, v = exact(cache)[:, row].repeat_interleave(3, dim=2)
        distances = torch.arange(len(row)) - own[:, None]
        scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
        if scoring.slopes is not None:
            scores += scoring.slopes[:, None, None] * distances
        scores[:, ((distances > 0) & causal) | (distances <= -(scoring.window or used))] = -torch.inf
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))

    spans, heads = Spans(np.arange(len(ends)), counts, np.zeros_like(ends), ends), Heads(6, 2, 16)
    packed = torch.from_numpy(reference.pack_spans(spans, heads, len(queries), causal))
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=2**30)
    plan = reference.plan_attention(packed, table, torch.cat(positions), heads, causal)
    reference.attend(queries, cache, plan, Scoring(1.0, window=2))  # another layer, which shares the plan
    cpu.check(reference.attend(queries, cache, plan, scoring), torch.cat(expected))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize(
    "sequences",
    [[(1, 40)], [(5, 40), (5, 40)], [(1, 9), (7, 30), (1, 200), (1, 20), (7, 7)]],
    ids=["one", "alike", "mixed"],
)
def test_attention(cpu, sequences, shuffled):
    for scoring in (Scoring(0.3), Scoring(0.3, window=6), Scoring(0.3, slopes=torch.rand(6))):
        compare_attention(cpu, sequences, scoring, shuffled=shuffled)
    compare_attention(cpu, sequences, Scoring(0.3), shuffled=shuffled, causal=False)
    compare_attention(cpu, sequences, Scoring(0.3), shuffled=shuffled, kv=FP8)


@pytest.mark.parametrize(("window", "causal"), [(0, True), (100, True), (0, False)])
def test_long_attention_by_products_keeps_large_scores_precise(monkeypatch, window, causal):
    monkeypatch.setattr(dot_product, "_products_are_faster", lambda: True)
    monkeypatch.setattr(dot_product, "_MOST_SCORES", 30_000)
    monkeypatch.setattr(F, "scaled_dot_product_attention", None)
    for sequences in ([(20, 600)], [(9, 520), (9, 700)]):
        compare_attention(BFLOAT16, sequences, Scoring(0.3, window=window), causal=causal, query_scale=20)

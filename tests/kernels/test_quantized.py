"""The kernels on FP8 weights and an FP8 cache, against their references."""

import pytest
import torch
from slotline.server.kernels import reference
from slotline.server.kernels.interface import Experts, Heads, Routing
from slotline.server.kernels.quantized import FP8, Quantized

from .conftest import TOLERANCE, exact
from .test_attention import MIXED, compare
from .test_layers import LINEARS, compare_linear

SIZES = [(1, 4168), (3, 328), (29, 328), (100, 208), (300, 208)]


def uneven(target, *shape):
    """Its rows differ in size, so that a scale from the wrong row shows."""
    return target.random(*shape) * 2 ** (torch.rand(*shape[:-1], 1) * 2 - 1).to(target.device, target.dtype)


def matrix(target, *shape):
    return Quantized.of(uneven(target, *shape) * shape[-1] ** -0.5)


def test_every_row_keeps_its_precision():
    rows = torch.randn(5, 4096, generator=torch.Generator().manual_seed(0))
    rows *= torch.tensor([1e-12, 1e-3, 1, 1e12, 0])[:, None]
    lost = (Quantized.of(rows).widened() - rows).norm(dim=1)
    assert (lost <= 0.03 * rows.norm(dim=1)).all()


def test_the_reference_computes_the_stated_product_at_every_batch_size():
    torch.manual_seed(0)
    x, weight = torch.randn(70, 96), Quantized.of(torch.randn(48, 96))
    expected = Quantized.of(x).widened().double() @ weight.widened().double().T
    for count in (1, 5, 70):
        torch.testing.assert_close(reference.linear(x[:count], weight), expected[:count].float())


@pytest.mark.parametrize("kind", LINEARS)
@pytest.mark.parametrize(("count", "depth"), SIZES)
def test_linear(gpu, target, kind, count, depth):
    turn = SIZES.index((count, depth)) + list(LINEARS).index(kind) + target.dtype.itemsize
    if target.device == "cpu" and turn % 4:
        pytest.skip("the interpreter is slow: it takes every fourth case")
    rows = 4112 if target.device == "cuda" else 38 if count == 1 else 80
    x, weight = uneven(target, count, depth), matrix(target, rows, depth)
    compare_linear(gpu, target, LINEARS[kind], x, weight, rows)


@pytest.mark.parametrize(("count", "number", "top_k"), [(1, 6, 2), (37, 5, 3), (140, 3, 2)])
def test_experts(gpu, target, count, number, top_k):
    gate_up, down = matrix(target, number, 160, 72), matrix(target, number, 72, 80)
    x, router = uneven(target, count, 72), target.random(count, number)
    wide, routing = Experts(exact(gate_up), exact(down), "silu"), Routing(number, top_k, renormalize=True)
    expected = reference.mix_experts(
        exact(x), reference.route(exact(router), routing), wide, torch.zeros(count, 72)
    )
    actual = gpu.mix_experts(
        x, gpu.route(router, routing), Experts(gate_up, down, "silu"), torch.zeros_like(x)
    )
    # The inner values are rounded to the dtype, and then to FP8. The first rounding, of relative size e,
    # tips a share e / s of them over by one of FP8's steps s = 1/8: an error of sqrt(e * s) in all.
    assert (exact(actual) - expected).norm() <= (TOLERANCE[target.dtype] / 8) ** 0.5 * expected.norm()


@pytest.mark.parametrize("scales", [None, torch.tensor([0.25, 2.0])])
def test_the_cache_rounds_and_saturates(gpu, target, scales):
    qkv = target.random(3, 5 * 64)
    qkv[1] *= 1000
    cache = torch.zeros(2, 4, 2, 64, dtype=FP8, device=target.device)
    reference_cache, slots = cache.cpu().clone(), target.ints([2, 0, 3])
    queries = reference.rotate_and_store(
        exact(qkv), reference_cache, slots.cpu(), slots.cpu(), cache_scales=scales
    )
    scales = None if scales is None else scales.to(target.device)
    target.check(gpu.rotate_and_store(qkv, cache, slots, slots, cache_scales=scales), queries)
    assert torch.equal(exact(cache), exact(reference_cache))
    assert exact(cache).max() == 448


@pytest.mark.parametrize("heads", [Heads(8, 2, 128), Heads(3, 1, 80)])
def test_attention_over_an_fp8_cache(gpu, target, heads):
    compare(gpu, target, heads, MIXED, kv=FP8)

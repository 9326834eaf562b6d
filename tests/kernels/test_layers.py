"""The kernels that work on each token by itself, against their references."""

import pytest
import torch
from slotline.server.kernels import reference
from slotline.server.kernels.grouped import Grouped
from slotline.server.kernels.interface import Experts, Norm, Routing, RowState
from slotline.server.kernels.quantized import Quantized

from .conftest import Target, exact


def make_norm(target, width, centered=False):
    norm = Norm(
        1 + target.random(width, scale=0.3), 1e-2, target.random(width) if centered else None, centered
    )
    return norm, Norm(exact(norm.weight), norm.eps, exact(norm.bias), centered)


def test_feed_fills_the_table_and_skips_padding(gpu, target):
    inputs = [[7, -1, -1, 0], [0, 3, 5, 0], [0, 3, 5, 0], [2, 0, 1, 0], [11, -1, 13, -1], [21, 22, 23, -1]]
    tables = torch.full((2, 3, 6), -5)
    states = [RowState(target.ints(tables), target.ints([40, 41, 42]), None, None, None)]
    states.append(RowState(tables.int(), states[0].last_tokens.cpu(), None, None, None))
    expected = reference.feed(torch.tensor(inputs, dtype=torch.int32)[:, :3], states[1])
    assert gpu.feed(target.ints(inputs), states[0]).tolist()[:3] == expected.tolist() == [7, 40, 41]
    tables[[0, 0, 1, 1, 1], [2, 1, 2, 0, 1], [0, 5, 0, 3, 5]] = torch.tensor([11, 13, 21, 22, 23])
    assert states[0].tables.tolist() == states[1].tables.tolist() == tables.tolist()


@pytest.mark.parametrize(
    ("width", "centered", "add"), [(72, False, False), (576, True, False), (4544, False, True)]
)
def test_norm(gpu, target, width, centered, add):
    x, residual = target.random(3, width) + 0.5, target.random(3, width) if add else None
    norm, reference_norm = make_norm(target, width, centered)
    expected = reference.norm(exact(x), reference_norm, exact(residual))
    target.check(gpu.norm(x, norm, residual), expected)


LINEARS = {
    "norm": {"norm": False},
    "layer-norm-gelu": {"norm": True, "bias": True, "activation": "gelu"},
    "gated-silu": {"norm": False, "activation": "silu", "gated": True},
    "gated-gelu-tanh": {"bias": True, "activation": "gelu_tanh", "gated": True},
    "relu": {"activation": "relu"},
    "residual": {"bias": True, "residual": True},
    "out": {"out": True},
}


@pytest.mark.parametrize("kind", LINEARS)
@pytest.mark.parametrize(("count", "depth"), [(1, 72), (1, 4168), (3, 328), (16, 512), (41, 200), (300, 72)])
def test_linear(gpu, target, kind, count, depth):
    # Enough rows that the card does not leave a few tokens to cuBLAS.
    rows = 2 * 2063 if target.device == "cuda" else 38 if count == 1 else 150
    weight = target.random(rows, depth, scale=depth**-0.5)
    compare_linear(gpu, target, LINEARS[kind], target.random(count, depth), weight, rows)


@pytest.mark.parametrize("depth", [1096, 2120, 8264])
def test_one_token_and_a_tall_matrix(gpu, target, depth):
    x, weight = target.random(1, depth), target.random(514, depth, scale=depth**-0.5)
    compare_linear(gpu, target, LINEARS["gated-silu"], x, weight, 514)


@pytest.mark.parametrize("kind", ["residual", "out"])
def test_linear_with_a_routers_few_rows(gpu, target, kind):
    compare_linear(
        gpu, target, LINEARS[kind], target.random(5, 1040), target.random(10, 1040, scale=0.03), 10
    )


@pytest.mark.parametrize(
    ("count", "depth", "kind"),
    [(2, 1024, "norm"), (8, 4168, "gated-silu"), (5, 4096, "gated-gelu-tanh"), (7, 1096, "residual")],
)
def test_a_few_tokens_over_several_blocks_of_depth(gpu, target, count, depth, kind):
    rows = 2 * 1031 if target.device == "cuda" else 518  # more than a router's
    weight = target.random(rows, depth, scale=depth**-0.5)
    compare_linear(gpu, target, LINEARS[kind], target.random(count, depth), weight, rows)


def test_linear_in_short_tiles(gpu, target):
    rows = 13 * gpu.launch.card().multiprocessors
    x, weight = target.random(9, 328), target.random(rows, 328, scale=0.05)
    compare_linear(gpu, target, LINEARS["residual"], x, weight, rows)


def test_a_few_tokens_each_keep_their_own_norm(gpu, target, monkeypatch):
    """Their sizes differ a thousandfold, and the last is a graph's padding."""
    if target.device == "cpu":  # Only bfloat16 absorbs the norm, and the interpreter lacks that type.
        monkeypatch.setattr(gpu.skinny_gemm, "absorbable", lambda x, norm, most_tokens: (x, norm))
    x, weight = target.random(5, 328), target.random(40, 328, scale=0.05)
    x *= x.new_tensor([0.1, 1, 10, 100, torch.nan])[:, None]
    norm, reference_norm = make_norm(target, 328)
    expected = reference.linear(exact(x[:4]), exact(weight), norm=reference_norm)
    target.check(gpu.linear(x, weight, norm=norm)[:4], expected)


def test_a_few_tokens_whose_gain_alone_would_overflow_float16(gpu, target):
    x, weight = target.random(3, 72, scale=5000), target.random(40, 72, scale=0.1)
    gain = x.new_full((72,), 30)
    expected = reference.linear(exact(x), exact(weight), norm=Norm(exact(gain), 1e-5))
    target.check(gpu.linear(x, weight, norm=Norm(gain, 1e-5)), expected)


@pytest.mark.parametrize(("count", "each"), [(9, 47), (32, 47), (9, 65)])
def test_linear_in_tall_tiles(gpu, target, count, each):
    rows = each * gpu.launch.card().multiprocessors
    x, weight = target.random(count, 200), target.random(rows, 200, scale=0.07)
    compare_linear(gpu, target, LINEARS["norm"], x, weight, rows)


def move_off_the_edges(target, x, norm):
    """Halfway between two of FP8's values, the last bit of a norm decides which way a value is rounded."""
    while True:
        y = reference.norm(exact(x), norm)
        scales = Quantized.of(y).scales
        down, up = (Quantized.of(y * factor, scales).widened() for factor in (1 - 2e-6, 1 + 2e-6))
        if (down == up).all():
            return
        x += target.random(*x.shape, scale=0.1) * (down != up).to(x.device)


def compare_linear(gpu, target, options, x, weight, rows):
    count, depth = x.shape
    bias = target.random(rows) if "bias" in options else None
    norm, reference_norm = make_norm(target, depth, options["norm"]) if "norm" in options else (None, None)
    if norm is not None and isinstance(weight, Quantized):
        move_off_the_edges(target, x, reference_norm)
    into = {name: target.random(count, rows) for name in ("residual", "out") if name in options}
    shared = {"activation": options.get("activation"), "gated": "gated" in options}
    reference_into = {name: exact(tensor) for name, tensor in into.items()}
    expected = reference.linear(
        exact(x), exact(weight), exact(bias), norm=reference_norm, **shared, **reference_into
    )
    actual = gpu.linear(x, weight, bias, norm=norm, **shared, **into)
    target.check(actual, expected)
    assert all(actual is tensor for tensor in into.values())


@pytest.mark.parametrize(("count", "width"), [(41, 88), (100, 88), (129, 200), (257, 200), (2100, 136)])
def test_gated_gemms_of_many_tokens(gpu, target, count, width):
    if target == Target("cpu", torch.float32):
        pytest.skip("float32 goes to cuBLAS")
    width += 4096 if target.device == "cuda" else 0
    x, weight = target.random(count, 136), target.random(2 * width, 136, scale=136**-0.5)
    expected = reference.linear(exact(x), exact(weight), activation="silu", gated=True)
    target.check(gpu.linear(x, weight, activation="silu", gated=True), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "normed"),
    [(3, 3, 64, 32, False), (9, 3, 80, 10, False), (7, 1, 96, 48, 2), (32, 1, 128, 64, 2),
     (4, 1, 256, 64, 2), (5, 5, 80, 0, False), (0, 3, 64, 0, False), (6, 2, 80, 40, 3), (6, 0, 80, 40, 2)],
)  # fmt: skip
def test_rotate_and_store(gpu, target, heads, kv_heads, size, pairs, normed):
    qkv, cache = target.random(4, (heads + 2 * kv_heads) * size), target.random(2, 9, kv_heads, size)
    positions, slots = target.ints([5, 0, 2, 0]), target.ints([8, 0, 3, -1])
    rotary = torch.randn(6, 2 * pairs, device=target.device) if pairs else None
    norms, reference_norms = (
        zip(*(make_norm(target, size) for _ in range(normed)), strict=True) if normed else (None, None)
    )
    reference_cache = exact(cache)
    expected = reference.rotate_and_store(
        exact(qkv), reference_cache, positions.cpu(), slots.cpu(), exact(rotary), reference_norms
    )
    target.check(gpu.rotate_and_store(qkv, cache, positions, slots, rotary, norms), expected)
    target.check(cache.flatten(0, 1), reference_cache.flatten(0, 1))


@pytest.mark.parametrize(
    ("count", "number", "top_k"), [(1, 6, 2), (1, 6, 3), (37, 5, 3), (140, 3, 2), (9, 40, 4), (20, 3, 2)]
)
def test_experts(gpu, target, count, number, top_k, width=40):
    hidden = 72
    gate_up = target.random(number, 2 * width, hidden, scale=hidden**-0.5)
    down = target.random(number, hidden, width, scale=width**-0.5)
    x, router, residual = (
        target.random(count, hidden),
        target.random(count, number),
        target.random(count, hidden, scale=0.1),
    )
    routing = Routing(number - top_k % 2, top_k, renormalize=top_k == 2, shared=top_k % 2 == 1)
    wide = Experts(exact(gate_up), exact(down), "silu")
    expected = reference.mix_experts(exact(x), reference.route(exact(router), routing), wide, exact(residual))
    if count > 1:  # One row of NaN stands for a graph's padding.
        x, router, residual = (
            torch.cat((t, torch.full_like(t[:1], torch.nan))) for t in (x, router, residual)
        )
    actual = gpu.mix_experts(x, gpu.route(router, routing), Experts(gate_up, down, "silu"), residual)
    target.check(actual[:count], expected)


@pytest.mark.parametrize("width", [40, 43])
def test_one_tokens_experts_in_more_tiles_than_are_read_ahead(gpu, target, monkeypatch, width):
    monkeypatch.setattr(gpu.moe, "_DOWN", gpu.moe._DOWN._replace(depth=32))
    test_experts(gpu, target, 1, 6, 3, width)


@pytest.mark.parametrize("count", [1, 19])
@pytest.mark.parametrize("stored", [lambda matrix: matrix, Grouped.in_int8], ids=["wide", "grouped"])
def test_experts_with_biases_and_clamped_gates(gpu, target, count, stored):
    matrices = stored(target.random(5, 80, 72, scale=0.6)), stored(target.random(5, 72, 40, scale=0.02))
    biases = target.random(5, 80), target.random(5, 72)
    x, logits, residual = (
        target.random(count, 72),
        target.random(count, 5),
        target.random(count, 72, scale=0.1),
    )
    wide = Experts(*map(exact, matrices), "clamped_swiglu", *map(exact, biases))
    routing = Routing(5, 3, renormalize=False)
    expected = reference.mix_experts(exact(x), reference.route(exact(logits), routing), wide, exact(residual))
    experts = Experts(*matrices, "clamped_swiglu", *biases)
    target.check(gpu.mix_experts(x, gpu.route(logits, routing), experts, residual), expected)


def test_a_gate_may_be_a_part_of_a_wider_matrix(gpu, target):
    x, gates = target.random(3, 75), target.random(3, 200)[:, 125:]
    expected = reference.sigmoid_gate(exact(x), exact(gates))
    target.check(gpu.sigmoid_gate(x, gates), expected)

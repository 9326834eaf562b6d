"""The kernels on grouped matrices, against the plain product with their values."""

import pytest
import torch
from slotline.server.engine.scheduler.step_sizes import padded_sizes
from slotline.server.kernels import reference
from slotline.server.kernels.grouped import BITS, WHOLE_ROW, Grouped, code_values, middle, pack, unpack
from slotline.server.kernels.interface import Experts, Routing
from slotline.server.kernels.quantized import Joined

from .conftest import Target, exact
from .test_layers import LINEARS, compare_linear

# The coding, the group, the scales' dtype, and what else it has.
KINDS = {
    "int4": ("int4", 128, torch.bfloat16),
    "int4-zeros": ("int4", 32, torch.float16, "zeros"),
    "int4-order": ("int4", 64, torch.float16, "zeros", "order"),
    "nvfp4": ("fp4", 16, torch.bfloat16, "row_scales"),
    "int8": ("int8", WHOLE_ROW, None, "row_scales"),
    "int8-zeros": ("int8", 16, torch.float16, "zeros"),
    "fp8": ("fp8", 128, torch.float32),
    "mxfp4": ("fp4", 32, torch.bfloat16),
}


def grouped(device, kind, *shape):
    """Every code occurs, and every scale differs from its neighbours."""
    (coding, group, dtype, *extras), (*stacked, rows, columns) = KINDS[kind], shape
    columns += -columns % 64 if "order" in extras else 0
    numbers = code_values(coding)
    usable = numbers.isfinite().nonzero().flatten().byte()
    codes = pack(usable[torch.randint(len(usable), (*stacked, rows, columns))], BITS[coding])
    table = (*stacked, -(-(columns + -columns % 64) // group), rows)
    size = columns**-0.5 / numbers[numbers.isfinite()].std()
    matrix = Grouped(
        coding, codes, shape[-1], group,
        ((0.5 + torch.rand(table)) * (1 if "row_scales" in extras else size)).to(dtype) if dtype else None,
        (middle(coding) + torch.randint(-3, 4, table)).bfloat16() if "zeros" in extras else None,
        (0.5 + torch.rand(*stacked, rows)) * size if "row_scales" in extras else None,
        (torch.rand(*stacked, columns).argsort() % shape[-1]).int() if "order" in extras else None,
    )  # fmt: skip
    return matrix.with_tensors(lambda _, tensor: tensor.to(device))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_layout_is_as_described(bits):
    codes = torch.randint(1 << bits, (2, 3, 100), dtype=torch.uint8)
    packed, fields = pack(codes, bits), 16 // bits
    for column in range(100):
        unit, within = divmod(column, 16 * fields)
        field = packed[..., 16 * unit + within % 16].int() >> (bits * (within // 16)) & (1 << bits) - 1
        assert torch.equal(field.byte(), codes[..., column])
    assert torch.equal(unpack(packed, bits)[..., :100], codes)


def test_int8_keeps_every_rows_precision():
    rows = torch.randn(5, 4096, generator=torch.Generator().manual_seed(0))
    rows *= torch.tensor([1e-12, 1e-3, 1, 1e12, 0])[:, None]
    assert ((Grouped.in_int8(rows).widened() - rows).norm(dim=1) <= 0.012 * rows.norm(dim=1)).all()


SIZES = [(1, 4168), (3, 1024), (29, 328), (300, 200)]  # tokens and depth


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("count", "depth"), SIZES)
def test_linear(gpu, target, kind, count, depth):
    turn = SIZES.index((count, depth)) + list(KINDS).index(kind)
    if target.device == "cpu" and (count > 29 or (turn + target.dtype.itemsize // 2) % 2):
        pytest.skip("the interpreter is slow: it takes every other small case")
    options = list(LINEARS.values())[(turn + (target.dtype == torch.float16)) % len(LINEARS)]
    rows = 1040 if target.device == "cuda" else 22 if count == 1 else 70
    compare_linear(
        gpu, target, options, target.random(count, depth), grouped(target.device, kind, rows, depth), rows
    )


@pytest.mark.parametrize("kind", ["int4-order", "nvfp4", "int8", "fp8"])
def test_widening(gpu, target, kind, monkeypatch):
    monkeypatch.setattr(gpu.grouped, "is_worth_widening", lambda *_: True)
    compare_linear(
        gpu, target, LINEARS["out"], target.random(3, 200), grouped(target.device, kind, 70, 200), 70
    )


@pytest.mark.parametrize(("count", "splits"), [(384, 1), (385, 1), (300, 2)])
def test_a_long_tile_that_is_half_empty(gpu, target, count, splits, monkeypatch):
    if target.dtype.itemsize > 2:
        pytest.skip("float32 has short tiles")
    tiles = gpu.grouped.Tiles(256, 128, 64, warps=8, stages=3, splits=splits)
    monkeypatch.setattr(gpu.grouped, "choose_tiles", lambda *_: tiles)
    x, matrix = target.random(count, 128), grouped(target.device, "int8", 70, 128)
    compare_linear(gpu, target, LINEARS["residual"], x, matrix, 70)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int4", "int4-zeros", "nvfp4", "int8", "fp8"])
@pytest.mark.parametrize(("rows", "depth"), [(28672, 4096), (4096, 14336)])
def test_a_feed_forward_block_at_every_padded_size(gpu, kind, rows, depth):
    """Its tiles are tall, long, half empty and split in turn, and then it is widened."""
    matrix, gated = grouped("cuda", kind, 128, depth), rows > depth
    # Its rows are drawn from a few. All of them in float32 would take gigabytes from the tests beside it.
    values, picked = matrix.widened(), torch.randint(128, (rows,), device="cuda")
    matrix = matrix.with_tensors(lambda name, own: own[picked] if name == "codes" else own[..., picked])
    for count in padded_sizes(1152)[7:]:
        x = torch.randn(count, depth, device="cuda").bfloat16()
        expected = (x.float() @ values.T)[:, picked]
        if gated:
            expected = torch.nn.functional.silu(expected[:, : rows // 2]) * expected[:, rows // 2 :]
        y = gpu.linear(x, matrix, activation="silu" if gated else None, gated=gated)
        Target("cuda", torch.bfloat16).check(y, expected)
        torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [16, 64, 256, 512, 1024])
def test_a_card_full_of_long_products_has_no_race(gpu, count):
    """Overwriting registers that a running matrix instruction still reads shows only under load."""
    matrix, x = grouped("cuda", "int4", 8192, 4096), torch.randn(count, 4096).cuda().bfloat16()
    expected = x.float() @ matrix.widened().T
    for _ in range(5):
        assert ((gpu.linear(x, matrix) - expected).norm(dim=1) < 0.005 * expected.norm(dim=1)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [8, 64, 500, 1100])
def test_experts_of_gpt_oss_shape(gpu, count):
    """Their rows are no multiple of a tile's depth, and each count has tiles of its own."""
    target, routing = Target("cuda", torch.bfloat16), Routing(8, 1, renormalize=True)
    experts = Experts(*(grouped("cuda", "mxfp4", 8, rows, 2880) for rows in (5760, 2880)), "silu")
    x, picks = target.random(count, 2880), gpu.route(target.random(count, 8), routing)
    wide = Experts(experts.gate_up.widened(), experts.down.widened(), "silu")
    expected = reference.mix_experts(x.float(), picks, wide, torch.zeros_like(x).float())
    target.check(gpu.mix_experts(x, picks, experts, torch.zeros_like(x)), expected)


@pytest.mark.parametrize("kind", ["gated-silu", "residual"])
@pytest.mark.parametrize("count", [1, 5])
def test_joined_rows(gpu, target, kind, count):
    parts = grouped(target.device, "int4-order", 80, 128), target.random(24, 128, scale=0.1)
    compare_linear(gpu, target, LINEARS[kind], target.random(count, 128), Joined(parts), 104)


@pytest.mark.parametrize("kind", ["int4-order", "nvfp4", "int8-zeros", "joined"])
@pytest.mark.parametrize("count", [1, 37, 210, 410, 530])  # the last three leave pieces of every size
def test_experts(gpu, target, kind, count):
    if target.device == "cpu" and count > 37 and (kind, count, target.dtype.itemsize) != ("nvfp4", 410, 2):
        pytest.skip("the interpreter is slow: it takes one long case")

    def matrix(*shape):
        if kind != "joined":
            return grouped(target.device, kind, 3, *shape)
        return Joined((target.random(1, *shape, scale=0.1), grouped(target.device, "int4", 2, *shape)))

    gate_up, down, routing = matrix(96, 136), matrix(136, 48), Routing(3, 2, renormalize=True)
    x, router = target.random(count, 136), target.random(count, 3)
    wide = Experts(exact(gate_up), exact(down), "silu")
    picks = reference.route(exact(router), routing)
    expected = reference.mix_experts(exact(x), picks, wide, torch.zeros(count, 136))
    experts = Experts(gate_up, down, "silu")
    target.check(gpu.mix_experts(x, gpu.route(router, routing), experts, torch.zeros_like(x)), expected)

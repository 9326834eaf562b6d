"""The C kernels against their references, compiled for each width of vector that this processor can run."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from slotline.server.kernels import cpu, reference
from slotline.server.kernels.cpu import gemm, library
from slotline.server.kernels.interface import Heads, Norm, Scoring, Spans

from .conftest import Target, exact
from .test_grouped import KINDS, grouped
from .test_layers import LINEARS, compare_linear, make_norm

pytestmark = pytest.mark.skipif(
    not library.SUPPORTED or not shutil.which("gcc"),
    reason="the C kernels need gcc on x86-64 Linux",
)
PROCESSORS = ["native", "x86-64", *["x86-64-v3"] * torch.cpu._is_avx2_supported()]


@pytest.fixture
def unloaded():
    library.library.cache_clear()
    yield
    library.library.cache_clear()


@pytest.fixture(
    scope="module",
    params=[(name, dtype) for name in PROCESSORS for dtype in (torch.float32, torch.bfloat16)],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def target(request):
    name, dtype = request.param
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "_GCC", [flag.replace("native", name) for flag in library._GCC])
        library.library.cache_clear()
        assert library.library(dtype) is not None
        torch.manual_seed(0)
        yield Target("cpu", dtype)
    library.library.cache_clear()


@pytest.mark.parametrize(("count", "width"), [(1, 7), (3, 576), (40, 1001)])
@pytest.mark.parametrize("centered", [False, True])
def test_norm(target, count, width, centered):
    x, residual = target.random(count, width) + 0.5, target.random(count, width)
    norm, wide_norm = make_norm(target, width, centered)
    for either in (norm, wide_norm):
        target.check(cpu.norm(x, either), reference.norm(exact(x), wide_norm))
    expected = reference.norm(exact(x), wide_norm, exact(residual))
    target.check(cpu.norm(x, norm, residual), expected)


@pytest.mark.parametrize("kind", LINEARS)
@pytest.mark.parametrize(
    ("count", "rows", "depth"),
    [
        *((1, 64, 72), (7, 150, 330), (16, 97, 2), (31, 33, 200), (75, 300, 50), (267, 300, 50)),
        *((1, 64, 32), (16, 97, 96), (23, 150, 64), (32, 33, 32), (37, 64, 160), (91, 300, 64)),  # for AMX
    ],
)
def test_linear(target, kind, count, rows, depth):
    options = LINEARS[kind]
    rows *= 2 if "gated" in options else 1
    x, weight = target.random(count, depth), target.random(rows, depth, scale=depth**-0.5)
    bias = target.random(rows) if "bias" in options else None
    norm, reference_norm = make_norm(target, depth, options["norm"]) if "norm" in options else (None, None)
    # The row after the last must stay as it is.
    buffers = {name: target.random(count + 1, rows) for name in ("residual", "out") if name in options}
    before = {name: exact(buffer) for name, buffer in buffers.items()}
    shared = {"activation": options.get("activation"), "gated": "gated" in options}
    reference_into = {name: buffer[:count] for name, buffer in before.items()}
    expected = reference.linear(
        exact(x), exact(weight), exact(bias), norm=reference_norm, **shared, **reference_into
    )

    strips = cpu.prepare(weight)
    assert isinstance(strips, gemm.Strips)
    into = {name: buffer[:count] for name, buffer in buffers.items()}
    actual = cpu.linear(x, strips, bias, norm=norm, **shared, **into)
    target.check(actual, expected)
    assert all(actual is tensor for tensor in into.values())
    assert all(torch.equal(exact(buffers[name][count]), before[name][count]) for name in buffers)


def test_rows_that_end_within_a_word(target):
    x, weight = target.random(3, 33), target.random(20, 33)
    target.check(cpu.linear(x, cpu.prepare(weight)), exact(x) @ exact(weight).T)


@pytest.mark.parametrize("depth", [200, 192])
def test_a_token_has_the_same_product_in_any_batch(target, depth):
    x, strips = target.random(83, depth), cpu.prepare(target.random(50, depth))
    assert torch.equal(cpu.linear(x, strips), torch.cat([cpu.linear(one, strips) for one in x.split(1)]))


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations_value_by_value(target, activation):
    values = torch.cat((torch.linspace(-12, 12, 997), torch.tensor([-1e30, -90, 90, 1e30, torch.nan])))
    x, weight = values[:, None].repeat(1, 2).to(target.dtype), torch.tensor([[1, 0]], dtype=target.dtype)
    expected = reference.linear(x.double(), weight.double(), activation=activation).to(target.dtype)
    torch.testing.assert_close(
        cpu.linear(x, cpu.prepare(weight), activation=activation), expected, equal_nan=True
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "pairs", "normed"),
    [
        (9, 3, 80, 10, False),
        (7, 1, 96, 48, 2),
        (32, 8, 128, 64, 2),
        (5, 5, 6, 0, False),
        (0, 3, 64, 0, False),
        (6, 2, 80, 40, 3),
        (6, 0, 80, 40, 2),
    ],
)
def test_rotate_and_store(target, heads, kv_heads, size, pairs, normed):
    qkv, cache = target.random(3, (heads + 2 * kv_heads) * size), target.random(2, 9, kv_heads, size)
    positions, slots = target.ints([5, 0, 2]), target.ints([8, -1, 3])
    rotary = torch.randn(6, 2 * pairs) if pairs else None
    norms = tuple(make_norm(target, size)[0] for _ in range(normed)) or None
    wide_norms = norms and tuple(replace(norm, weight=exact(norm.weight)) for norm in norms)
    reference_cache = exact(cache)
    expected = reference.rotate_and_store(exact(qkv), reference_cache, positions, slots, rotary, wide_norms)
    for either in (norms, wide_norms):
        target.check(cpu.rotate_and_store(qkv, cache, positions, slots, rotary, either), expected)
        target.check(cache.flatten(0, 1), reference_cache.flatten(0, 1))


def compare_attention(target, heads, sequences, scoring, causal=True, first_key=0):
    """`sequences` are (queries, keys). Their slots are shuffled, in a pool that is otherwise NaN."""
    counts, ends = np.array(sequences, np.int32).T
    order = torch.randperm(2 * ends.sum())[: ends.sum()].int()
    table = torch.full((len(ends), ends.max()), 2**30, dtype=torch.int32)
    for row, slots in zip(table, order.split(ends.tolist()), strict=True):
        row[: len(slots)] = slots
    table = table.flip(0)
    cache = torch.full((2, 2 * len(order), heads.kv, heads.size), torch.nan, dtype=target.dtype)
    cache[:, order] = target.random(2, len(order), heads.kv, heads.size)
    spans = Spans(np.arange(len(ends), dtype=np.int32)[::-1], counts, np.full_like(ends, first_key), ends)
    positions = torch.cat([torch.arange(end - count, end) for count, end in sequences]).int()
    queries = target.random(len(positions), heads.query, heads.size, scale=2)
    planned = (
        torch.from_numpy(cpu.pack_spans(spans, heads, len(queries), causal)),
        table,
        positions,
        heads,
        causal,
    )
    expected = reference.attend(exact(queries), exact(cache), reference.plan_attention(*planned), scoring)
    target.check(cpu.attend(queries, cache, cpu.plan_attention(*planned), scoring), expected)


MIXED = [(1, 1), (1, 300), (1, 64), (1, 65), (9, 40), (1, 17)]


@pytest.mark.parametrize(
    "heads", [Heads(9, 3, 64), Heads(2, 2, 128), Heads(7, 1, 96), Heads(4, 2, 80), Heads(2, 1, 6)]
)
@pytest.mark.parametrize("sequences", [MIXED, [(1, 700)], [(5, 5), (1, 9)]])
def test_attention(target, heads, sequences):
    compare_attention(target, heads, sequences, Scoring(heads.size**-0.5))


@pytest.mark.parametrize(
    "scoring",
    [
        Scoring(0.2, window=21),
        Scoring(0.2, softcap=2.0, window=150),
        Scoring(0.2, slopes=torch.tensor([0.5, -0.5, 0.004])),
        Scoring(0.2, distance_bias=torch.linspace(-3, 3, 3 * 41).sin().view(3, 41) * 3),
        Scoring(0.2, window=21, sinks=torch.tensor([9.0, -3.0, 4.0])),
    ],
    ids=["window", "softcap", "slopes", "distance-bias", "sinks"],
)
def test_scoring(target, scoring):
    compare_attention(target, Heads(3, 1, 32), MIXED, scoring)


@pytest.mark.parametrize("causal", [True, False])
def test_keys_that_start_late(target, causal):
    compare_attention(
        target, Heads(3, 1, 64), [(1, 31), (1, 300), (20, 50)], Scoring(0.2), causal, first_key=30
    )


def test_a_strided_input_is_refused(target):
    with pytest.raises(AssertionError):
        cpu.norm(target.random(4, 16)[:, :8], Norm(target.random(8), 1e-5))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no compiler", "No such file"),
        ("a failing compiler", "no-such-flag"),
        ("no cache", "Not a directory"),
    ],
)
def test_the_reference_kernels_stand_in_and_the_log_says_why(
    unloaded, monkeypatch, tmp_path, caplog, fault, cause
):
    if fault == "no compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "no cache":
        monkeypatch.setenv("XDG_CACHE_HOME", __file__)
    else:
        monkeypatch.setattr(library, "_GCC", [*library._GCC, "--no-such-flag"])
    target = Target("cpu", torch.float32)
    x, weight, (norm, _) = target.random(2, 8), target.random(5, 8), make_norm(target, 8)
    target.check(cpu.linear(x, cpu.prepare(weight), norm=norm), reference.linear(x, weight, norm=norm))
    compare_attention(target, Heads(3, 1, 64), MIXED, Scoring(0.2))
    (record,) = caplog.records
    assert "need gcc" in record.message
    assert cause in record.message


@pytest.fixture
def empty_cache(unloaded, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_GCC", [*library._GCC, "-O0"])  # These tests run no kernel.


def test_a_second_start_compiles_nothing(empty_cache, tmp_path):
    library.library(torch.float32)
    (built,) = (tmp_path / "slotline").iterdir()
    identity = built.stat().st_ino
    library.library.cache_clear()
    assert library.library(torch.float32) is not None
    assert [path.stat().st_ino for path in built.parent.iterdir()] == [identity]


def test_a_damaged_library_is_rebuilt(empty_cache):
    built = library._compiled([*library._GCC, "-DBFLOAT16=0"])
    size = built.stat().st_size
    for content in (b"", built.read_bytes()[:6000]):
        built.write_bytes(content)
        assert library._compiled([*library._GCC, "-DBFLOAT16=0"]).stat().st_size == size
    assert library.library(torch.float32).lanes


@pytest.mark.parametrize("kind", KINDS)
def test_grouped_products(target, kind):
    for count, options in zip((1, 2, 1, 15, 1, 4, 40), LINEARS.values(), strict=True):
        compare_linear(cpu, target, options, target.random(count, 200), grouped("cpu", kind, 74, 200), 74)

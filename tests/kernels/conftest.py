import functools
import os
from dataclasses import dataclass, replace

import pytest
import torch
from slotline.server.kernels.grouped import Grouped
from slotline.server.kernels.quantized import FP8, Joined, Quantized

# Of the error's norm, against a float32 reference on the same rounded inputs: a few roundings of the dtype.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Target:
    device: str
    dtype: torch.dtype

    def random(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)

    def ints(self, values):
        return torch.as_tensor(values).to(self.device, torch.int32)

    def check(self, actual, expected):
        """Row by row, so that one wrong token cannot hide among many right ones."""
        assert actual.shape == expected.shape
        assert actual.dtype == self.dtype
        error = (actual.cpu().float() - expected.cpu()).flatten(1).norm(dim=1)
        allowed = TOLERANCE[self.dtype] * expected.cpu().flatten(1).norm(dim=1)
        assert (error <= allowed).all(), f"off by {error.max()} in {len(actual)} rows"


def exact(tensor):
    """A float32 copy on the CPU, for a reference."""
    if isinstance(tensor, Quantized):
        return Quantized(tensor.values.cpu(), tensor.scales.cpu())
    if isinstance(tensor, Grouped | Joined):
        return tensor.widened().cpu()
    return None if tensor is None else tensor.to("cpu", torch.float32, copy=True)


def _convert_as_a_gpu_does(values, source, result, rounding):
    """The interpreter's own conversion to FP8 drops the carry when it rounds up, and does not saturate."""
    dtypes = {"fp8e4nv": FP8, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    wide = torch.tensor(values).view(dtypes[source.name]).float()
    if result.name == "fp8e4nv":
        return wide.clamp(-448, 448).to(FP8).view(torch.uint8).numpy()
    return wide.to(dtypes[result.name]).numpy()


def _cached(function, key):
    """Triton's types never change, but not all can be hashed."""
    results = {}

    def cached(*arguments):
        if (name := key(*arguments)) not in results:
            results[name] = function(*arguments)
        return results[name]

    return cached


def _drop_repeated_work(monkeypatch):
    """Three quarters of the interpreter's time go to work that changes nothing.

    It patches triton.language again for each call that one kernel function makes to another, computes
    checks for overflow that only its debug mode reads, and derives the same types for every operation.
    """
    from triton.language import block_type
    from triton.runtime import interpreter

    patch_once, builder = functools.cache(interpreter._patch_lang), interpreter.interpreter_builder

    def call(self, *arguments, **options):
        patch_once(self.fn)
        return self.rewrite()(*arguments, **options)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    for owner, name, key in (
        (interpreter, "_get_np_dtype", lambda kind: kind.name),
        (block_type, "to_ir", lambda block, _: block.name),
        (block_type, "with_element_ty", lambda block, element: (block.name, element.name)),
    ):
        monkeypatch.setattr(owner, name, _cached(getattr(owner, name), key))


@pytest.fixture
def gpu(monkeypatch):
    """The Triton kernels: on the GPU if there is one, else interpreted as on a small sm_90 card."""
    pytest.importorskip("triton")
    from slotline.server.kernels import gpu
    from slotline.server.kernels.gpu import launch

    if os.environ.get("TRITON_INTERPRET"):
        monkeypatch.setattr(launch, "card", lambda: launch.Card(6, 227 << 10, 90))
        monkeypatch.setattr("triton.runtime.interpreter._convert_float", _convert_as_a_gpu_does)
        _drop_repeated_work(monkeypatch)
    torch.manual_seed(0)
    return gpu


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", torch.float32), id="interpreted-float32"),
        pytest.param(Target("cpu", torch.float16), id="interpreted-float16"),
        pytest.param(Target("cuda", torch.bfloat16), id="cuda-bfloat16", marks=pytest.mark.gpu),
        pytest.param(Target("cuda", torch.float16), id="cuda-float16", marks=pytest.mark.gpu),
    ]
)
def target(request):
    if request.param.device == "cpu" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton is not in interpreter mode")
    return request.param

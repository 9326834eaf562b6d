"""Holds packers.py to the makers' own libraries, so that the tests and the loader cannot share a mistake.

compressed-tensors is a development dependency. The others are heavy, and their tests skip unless you run:

    pip install --no-deps --target build/makers autoawq==0.2.7.post3 auto-gptq==0.7.1 nvidia-modelopt \
        omegaconf antlr4-python3-runtime==4.9.3 'pulp<4' scipy
    PYTHONPATH=build/makers pytest tests/checkpoints/test_makers.py
"""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.models.direct import assert_matches, load
from tests.models.tiny import Tiny, random_model

from . import packers
from .test_formats import MODELS

WEIGHT = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


def one_file(package, path):
    """Without the rest of its package, which needs an older transformers."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed: see this file's docstring")
    return runpy.run_path(str(Path(spec.origin).parent / path))


def test_autoawq_reads_ours():
    tensors, values = packers.awq(WEIGHT)
    dequantize = one_file("awq", "utils/packing_utils.py")["dequantize_gemm"]
    assert torch.equal(
        dequantize(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 64).T, values
    )


@pytest.mark.parametrize("settings", [{}, {"seed": 0}, {"bits": 8}, {"zeros": False}])
def test_autogptq_writes_the_same(settings):
    quantized, (tensors, values) = packers.integers(WEIGHT, **settings), packers.gptq(WEIGHT, **settings)
    layer = one_file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
    theirs, linear = layer(settings.get("bits", 4), 64, 256, 64, False), torch.nn.Linear(256, 64, bias=False)
    linear.weight.data = values
    theirs.pack(linear, quantized.scales.float(), quantized.zeros.float(), quantized.groups.int())
    for name, ours in tensors.items():
        assert torch.equal(getattr(theirs, name), ours), name


def test_modelopt_writes_the_same():
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor", reason="see this file's docstring")
    tensors, values = packers.modelopt_nvfp4(WEIGHT)
    theirs, scales, overall = qtensor.NVFP4QTensor.quantize(WEIGHT.clone(), 16)
    assert torch.equal(theirs._quantized_data, tensors["weight"])
    assert torch.equal(scales.float(), tensors["weight_scale"].float())
    assert overall == tensors["weight_scale_2"]
    torch.testing.assert_close(
        theirs.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16}), values
    )


def test_transformers_reads_our_mxfp4():
    tensors, values = packers.stacked_mxfp4(WEIGHT.view(2, 32, 256))
    assert torch.equal(convert_moe_packed_tensors(**tensors, dtype=torch.float32).mT, values)


@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16", "MXFP4A16", "FP8_BLOCK"])
def test_what_compressed_tensors_writes_is_served(scheme, tmp_path):
    """The library writes the config and the tensors, and rounds the oracle's weights."""
    pytest.importorskip("compressed_tensors")
    from .by_maker import save_compressed

    model_type, settings = MODELS["llama"]
    rounded = save_compressed(
        random_model(model_type, settings | {"intermediate_size": 256}), scheme, tmp_path
    )
    assert_matches(load(tmp_path), Tiny(tmp_path, rounded))

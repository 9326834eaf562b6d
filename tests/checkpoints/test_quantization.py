"""--quantize and --kv-dtype through gRPC, against transformers with the same values rounded."""

import copy
import random

import pytest
import torch
from slotline.server.checkpoints import quantization
from slotline.server.engine.runner import hardware
from slotline.server.errors import StartupError
from slotline.server.kernels.quantized import FP8
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from tests import folders
from tests.engine.test_whole_path import ids, oracle, run_together, save_llama, served
from tests.models.direct import ANSWER, PROMPT, load, logprobs
from tests.models.test_families import converse, oracle_logprobs, served_logprobs
from tests.models.tiny import Tiny, tiny
from tests.serving import serve

CASES = {
    "int8": ("--quantize", "int8"),
    "fp8": ("--quantize", "fp8"),
    "fp8 cache": ("--kv-dtype", "fp8"),
    "fp8 and fp8 cache": ("--quantize", "fp8", "--kv-dtype", "fp8"),
}


def rounded(rows, to_int8=False):
    scales = rows.abs().amax(-1, keepdim=True).float() * (1 / 127 if to_int8 else 1 / 448)
    scaled = rows * (1 / scales)
    return ((scaled.round() if to_int8 else scaled.to(FP8).float()) * scales).to(rows.dtype)


def attend_over_fp8(module, query, key, value, *rest, **options):
    key, value = (half.to(FP8).to(half.dtype) for half in (key, value))
    return eager_attention_forward(module, query, key, value, *rest, **options)


AttentionInterface.register("over_fp8", attend_over_fp8)
AttentionMaskInterface.register("over_fp8", eager_mask)


def quantized(model, flags):
    model, flags = copy.deepcopy(model), dict(zip(flags[::2], flags[1::2], strict=True))
    for name, module in model.named_modules():
        if name.endswith("_proj") and "--quantize" in flags:
            module.weight.data = rounded(module.weight.data, flags["--quantize"] == "int8")
            if flags["--quantize"] == "fp8":
                module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    if "--kv-dtype" in flags:
        model.set_attn_implementation("over_fp8")
    return model


@pytest.mark.parametrize("case", CASES)
def test_the_reference_kernels_round_what_the_docs_say(case):
    model, flags = tiny("llama-biased"), CASES[case]
    sizes = ("--kv-slots", 1024, "--max-running", 4, "--step-tokens", 32)
    with serve(model.folder, "--device", "cpu", "--dtype", "float32", *sizes, *flags) as server:
        exchanges = converse(server, encoder_decoder=False)
    found = served_logprobs(exchanges)
    errors = (found - oracle_logprobs(exchanges, Tiny("", quantized(model.oracle, flags)))).abs()
    # A value on the edge between two of FP8's may round either way, and moves all the tokens after it.
    assert errors.quantile(1.0 if case == "int8" else 0.25) < 1e-4
    assert errors.mean() < 0.25 * (found - oracle_logprobs(exchanges, model)).abs().mean()


@pytest.mark.parametrize("name", ["mixtral", "gpt2", "flan-t5"])
@pytest.mark.parametrize(("quantize", "error"), [("int8", 0.03), ("fp8", 0.2)])
def test_other_kinds_of_model(name, quantize, error):
    found = logprobs(load(tiny(name).folder, quantize=quantize))
    assert 1e-4 < (found - tiny(name).logprobs(PROMPT, ANSWER)).abs().median() < error


def test_an_fp8_cache_has_twice_the_slots(tmp_path, monkeypatch):
    folder, slots = folders.save_llama(tmp_path, vocab_size=256), []
    monkeypatch.setattr(hardware, "free_bytes", lambda device: 2 << 20)
    for kv_dtype in ("auto", "fp8"):
        with serve(folder, "--dtype", "bfloat16", "--kv-dtype", kv_dtype, "--memory-fraction", 1) as server:
            slots.append(server.health().load.total_kv_slots)
    assert slots[1] // 2 == slots[0]


def test_an_a100_is_offered_int8(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    gpu = torch.device("cuda", 0)
    with pytest.raises(StartupError, match=r"8\.9.*A100.*--quantize int8"):
        quantization.choose("fp8", gpu)
    assert not quantization.has_fp8(gpu)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    assert quantization.choose("fp8", gpu) == FP8


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_graphs_are_as_accurate_as_transformers(case, tmp_path, monkeypatch):
    import triton

    model, rng, compiled = save_llama(tmp_path, hidden=1024, layers=2).cuda(), random.Random(0), []
    sizes = ("--kv-slots", 16384, "--max-running", 320, "--step-tokens", 1024)
    with serve(tmp_path, "--device", "cuda", "--dtype", "bfloat16", *sizes, *CASES[case]) as server:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        paths = {
            f"{count} streams": run_together(server, [ids(rng, 9) for _ in range(count)], 3 + 300 // count)
            for count in (1, 9, 30, 100, 200)
        }
        paths["scored prompt"] = run_together(
            server, [ids(rng, 1400)], 1, output={"logprobs": True, "prompt_logprobs": True}
        )
    assert compiled == []
    exact = quantized(model, CASES[case])
    coarse = copy.deepcopy(exact).bfloat16()
    coarse.model.rotary_emb = exact.model.rotary_emb  # as from_pretrained leaves it: in float32
    for path, exchanges in paths.items():
        expected = oracle(exact, exchanges)
        ours, theirs = (
            (found - expected).abs().mean() for found in (served(exchanges), oracle(coarse, exchanges))
        )
        print(f"{case}, {path}: mean error {ours:.4f}, {ours / theirs:.2f} times transformers'")
        assert ours <= 1.5 * theirs, path

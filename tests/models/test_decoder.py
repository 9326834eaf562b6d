"""The decoder's cost in kernel calls, random weights, and that the tiny models can tell wrong from right."""

import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.errors import StartupError
from slotline.server.kernels import reference

from .direct import ANSWER, PROMPT, edited_copy, load, logprobs
from .tiny import NAMES, WINDOW, tiny

SIX = ["linear", "rotate_and_store", "attend", "linear", "linear", "linear"]


@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt-neox", "gpt2"])
def test_a_layer_is_six_kernel_calls_and_the_head_is_one(name):
    kernels = mock.Mock(wraps=reference)
    model = load(tiny(name).folder, kernels=kernels)
    kernels.reset_mock()
    logprobs(model)
    assert [call[0] for call in kernels.method_calls] == [*SIX, *SIX, "linear"]


@pytest.mark.parametrize("name", NAMES)
def test_random_weights_need_only_the_config(name, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny(name).folder / "config.json").read_bytes())
    assert logprobs(load(tmp_path, random_weights=True), PROMPT[:3], ANSWER[:3]).isfinite().all()


def test_random_weights_are_small_with_unit_norms():
    kernels = mock.Mock(wraps=reference)
    logprobs(load(tiny("gemma2").folder, kernels=kernels, random_weights=True))
    first = kernels.linear.call_args_list[0]
    assert first.args[1].std().item() == pytest.approx(0.02, rel=0.02)
    assert first.kwargs["norm"].weight.eq(1).all()


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("llama", lambda attention: replace(attention, rotary=None)),
        ("llama", lambda attention: replace(attention, rotary=replace(attention.rotary, theta=5000.0))),
        ("mistral", lambda attention: replace(attention, window=WINDOW + 1)),
        ("gemma2", lambda attention: replace(attention, softcap=0.0)),
        ("bloom", lambda attention: replace(attention, alibi=False)),
    ],
)
def test_a_mistake_would_fail_even_in_bfloat16(name, mistake):
    model, checkpoint = tiny(name), Checkpoint.open(str(tiny(name).folder))
    layers = tuple(replace(layer, mixer=mistake(layer.mixer)) for layer in checkpoint.spec.layers)
    wrong = load(replace(checkpoint, spec=replace(checkpoint.spec, layers=layers)))
    exact = model.logprobs(PROMPT, ANSWER)
    rounding = (model.cast(torch.bfloat16).logprobs(PROMPT, ANSWER) - exact).abs().mean()
    assert (logprobs(wrong) - exact).abs().mean() > 3 * rounding


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"num_kv_shared_layers": 1}, "no full_attention layer with a cache"),
        ("gemma4-everything", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("glm4-moe", {"n_shared_experts": 2}, "n_shared_experts"),
        ("glm4-moe", {"n_group": 4}, "15 experts from 2 of 4 equal groups"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek-v3", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(name, settings, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(str(edited_copy(tiny(name).folder, tmp_path, **settings)))


def test_loading_imports_no_model_code_and_no_compiler():
    names = ("llama", "t5", "bloom", "gemma3-multimodal", "gemma4-everything", "deepseek-v3", "gpt-oss")
    folders = [str(tiny(name).folder) for name in names]
    # transformers 5.17's config classes import the compiler themselves, so it is counted from after opening.
    program = f"""
import sys
from tests.models.direct import Checkpoint, load
checkpoints = [Checkpoint.open(folder) for folder in {folders}]
before = set(sys.modules)
for checkpoint in checkpoints:
    load(checkpoint)
print("transformers.modeling_utils" in sys.modules, "torch._dynamo" in set(sys.modules) - before)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False False"

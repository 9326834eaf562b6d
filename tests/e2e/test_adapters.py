"""LoRA adapters that peft wrote, through real servers, against their merged models."""

import copy
import json
import shutil

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from slotline.server.errors import StartupError
from slotline.server.kernels.grouped import Grouped

from tests.engine.test_memory import FIELDS, ids, serving
from tests.models.test_families import error_ratio, oracle_logprobs, served_logprobs
from tests.models.tiny import Tiny, tiny
from tests.serving import joined, serve_process, wait_until

from .helpers import refused

KINDS = {
    "all": {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"},
    "keys": {"r": 17, "use_rslora": True, "target_modules": ["k_proj", "up_proj"]},
    "patterns": {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "rank_pattern": {"v_proj": 3, "layers.1.mlp.down_proj": 24},
        "alpha_pattern": {"1.self_attn.q_proj": 2},
    },
}


def save_adapter(base, folder, seed=0, pickled=False, **settings):
    """Returns the merged model."""
    torch.manual_seed(seed)
    model = get_peft_model(copy.deepcopy(base.oracle), LoraConfig(init_lora_weights=False, **settings))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (parameter.data * 0.6).bfloat16().float()
    model.peft_config["default"].base_model_name_or_path = str(base.folder)
    model.save_pretrained(folder, safe_serialization=not pickled, save_embedding_layers=False)
    return Tiny(folder, model.merge_and_unload())


def save_all(base, folder):
    merged = {
        name: save_adapter(base, folder / name, pickled=name == "keys", **kind)
        for name, kind in KINDS.items()
    }
    return merged | {"": base}


def ask(server, name, prompt, new_tokens=12):
    return prompt, server.submit(model=name, tokens={"ids": prompt}, max_new_tokens=new_tokens, **FIELDS)


def assert_merged(asked, model):
    exchanges = [(prompt, call.result()) for prompt, call in asked]
    torch.testing.assert_close(
        served_logprobs(exchanges), oracle_logprobs(exchanges, model), atol=1e-4, rtol=0
    )


def mixed_batch(server, models, new_tokens=12):
    """All have the same prompts, so a prefix that passed from one to another would show."""
    rounds = [
        {name: ask(server, name, ids(0, 60) + ids(n, 9), new_tokens) for name in models} for n in (1, 2)
    ]
    return {name: [asked[name] for asked in rounds] for name in models}


@pytest.mark.parametrize(("family", "slots"), [("llama", 8), ("qwen3.5", 2)])
def test_each_adapter_of_a_mixed_batch_gives_its_merged_model(tmp_path, family, slots):
    models = save_all(tiny(family), tmp_path)
    flags = ("--lora-dir", tmp_path, "--max-loras", slots, "--step-tokens", 50, "--speculate", "ngram")
    with serving(tiny(family).folder, "cpu", 999, *flags) as server:
        assert server.health().model.adapters == sorted(KINDS)
        for name, asked in mixed_batch(server, models).items():
            assert_merged(asked, models[name])
            assert asked[0][1].result().model == (name or str(tiny(family).folder))
        assert ask(server, "all", ids(0, 60) + ids(1, 9))[1].result().usage.cached_prompt_tokens >= 60


@pytest.mark.parametrize("family", ["gpt2", "gpt-neox", "phi3", "glm", "gemma4-everything", "qwen3-next"])
def test_fused_transposed_and_reordered_matrices(tmp_path, family):
    targets = r".*(c_attn|c_fc|query_key_value|_4h|qkv_proj|[qk]_proj|in_proj_qkvz|\.0\.mlp\.gate_up_proj)"
    merged = save_adapter(
        tiny(family), tmp_path / "a", target_modules=targets, fan_in_fan_out=family == "gpt2"
    )
    with serving(merged.folder, "cpu", 200) as server:  # The adapter is the MODEL.
        assert_merged([ask(server, "", ids(0, 30))], merged)


def test_an_adapter_beside_full_weights_is_applied_to_them(tmp_path):
    merged = save_adapter(tiny("llama"), tmp_path, **KINDS["all"])
    shutil.copytree(tiny("llama").folder, tmp_path, dirs_exist_ok=True)
    setting(base_model_name_or_path=str(tmp_path / "absent"))(tmp_path)
    with serving(tmp_path, "cpu", 200) as server:
        assert_merged([ask(server, "", ids(0, 30))], merged)


def test_two_ranks_over_a_quantized_base(tmp_path):
    base = copy.deepcopy(tiny("llama").oracle)
    for name, parameter in base.named_parameters():
        if name.endswith(
            "proj.weight"
        ):  # Each half of a row reaches the same peak, so that ranks round alike.
            parameter.data[:, [0, -1]] = parameter.data.abs().amax(1, keepdim=True)
            parameter.data = Grouped.in_int8(parameter.data).widened().contiguous()
    base.save_pretrained(tmp_path / "base")
    models = save_all(Tiny(tmp_path / "base", base), tmp_path / "adapters")
    flags = (
        "--device",
        "cpu",
        "--kv-slots",
        999,
        "--quantize",
        "int8",
        "--tensor-parallel",
        2,
        "--max-loras",
        2,
    )
    with serve_process(tmp_path / "base", *flags, "--lora-dir", tmp_path / "adapters") as server:
        for name, asked in mixed_batch(server, models).items():
            assert_merged(asked, models[name])


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [("--max-loras", 2, "--step-tokens", 64), ("--step-tokens", 512)])
def test_on_a_gpu(tmp_path, flags):
    models = save_all(tiny("llama"), tmp_path)
    with serving(tiny("llama").folder, "cuda", 2000, "--lora-dir", tmp_path, *flags) as server:
        for name, asked in mixed_batch(server, models, 150).items():
            exchanges = [(prompt, call.result()) for prompt, call in asked]
            assert error_ratio(exchanges, models[name], models[name].cast(torch.bfloat16)) <= 1.5


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    flags = ("--lora-dir", folder, "--max-lora-rank", 24, "--served-name", "base", "--http", "127.0.0.1:0")
    with serving(tiny("llama").folder, "cpu", 999, *flags) as server:
        server.folder = folder
        yield server


def test_an_adapter_is_added_and_replaced_while_serving(live):
    old = save_adapter(tiny("llama"), live.folder / "mine", **KINDS["all"])
    stream = live.stream(model="mine", tokens={"ids": ids(0, 60)}, max_new_tokens=190, **FIELDS)
    first = next(stream)
    new = save_adapter(tiny("llama"), live.folder / "mine", seed=1, **KINDS["all"])
    assert_merged([ask(live, "mine", ids(0, 60))], new)
    running = [(ids(0, 60), joined([first, *stream]))]
    torch.testing.assert_close(served_logprobs(running), oracle_logprobs(running, old), atol=1e-4, rtol=0)

    client = openai.OpenAI(base_url=f"http://{live.http}/v1", api_key="-")
    assert {"base", "mine"} <= {model.id for model in client.models.list()}
    shutil.rmtree(live.folder / "mine")
    with refused("NOT_FOUND", "mine"):
        ask(live, "mine", [5])[1].result()
    wait_until(lambda: "mine" not in live.health().model.adapters)


def test_a_name_is_no_path_and_hides_no_base(live):
    for name in ("base", "real"):
        save_adapter(tiny("llama"), live.folder / name, **KINDS["all"])
    assert_merged([ask(live, "base", ids(0, 9))], tiny("llama"))
    for name in (".", "real/", "./real", f"../{live.folder.name}/real", str(live.folder / "real"), "a\0"):
        with refused("NOT_FOUND"):
            ask(live, name, [5])[1].result()


def cut_short(folder):
    weights = folder / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])


def setting(**settings):
    def edit(folder):
        config = folder / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))

    return edit


@pytest.mark.parametrize(
    ("family", "settings", "spoil", "phrase"),
    [
        ("llama", {"use_dora": True}, None, "sets use_dora"),
        ("llama", {"modules_to_save": ["lm_head"]}, None, "sets modules_to_save"),
        ("llama", {"target_modules": ["lm_head"]}, None, "changes 'lm_head'"),
        ("llama", {"target_modules": ["embed_tokens"]}, None, "lora_embedding_A"),
        ("llama", {"r": 25}, None, "--max-lora-rank is 24"),
        ("qwen2", {}, None, "is for another model"),
        ("llama", {}, setting(init_lora_weights="pissa"), "sets init_lora_weights"),
        ("llama", {}, setting(r=4), "of rank 4"),
        ("llama", {}, cut_short, "incomplete"),
        ("llama", {}, lambda folder: (folder / "adapter_config.json").write_text("{"), "no readable"),
    ],
)
def test_a_bad_adapter_fails_only_its_own_calls(live, family, settings, spoil, phrase):
    save_adapter(tiny(family), live.folder / "bad", **{"target_modules": ["q_proj"]} | settings)
    if spoil:
        spoil(live.folder / "bad")
    good = ask(live, "", ids(0, 9))
    with refused("FAILED_PRECONDITION", phrase) as caught:
        ask(live, "bad", [5])[1].result()
    assert str(live.folder) not in caught.value.details()
    assert_merged([good], tiny("llama"))


def test_a_bad_adapter_as_the_model_stops_the_start(tmp_path):
    save_adapter(tiny("llama"), tmp_path, use_dora=True, target_modules=["q_proj"])
    with pytest.raises(StartupError, match="sets use_dora"), serving(tmp_path, "cpu", 99):
        pass

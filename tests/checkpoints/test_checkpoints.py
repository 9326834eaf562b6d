"""Checkpoints as people really have them: each loads correctly, or is refused with the cause."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.errors import StartupError

from tests.models.direct import assert_matches, edited_copy, load, logprobs
from tests.models.tiny import CONTEXT, tiny

WEIGHTS = "model.safetensors"


def rewritten(name, folder, change=dict, **settings):
    """A copy of a tiny checkpoint whose tensors went through `change`."""
    edited_copy(tiny(name).folder, folder, **settings)
    tensors = change(load_file(tiny(name).folder / WEIGHTS))
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / WEIGHTS)
    return folder


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def sharded(folder, count, whole=WEIGHTS, save=save_file):
    """A copy of the tiny Llama whose tensors are dealt out among shards. Returns their paths."""
    edited_copy(tiny("llama").folder, folder)
    tensors = load_file(tiny("llama").folder / WEIGHTS)
    (folder / WEIGHTS).unlink()
    names = [whole.replace(".", f"-{i}.") for i in range(count)] if count > 1 else [whole]
    places = {key: names[i % count] for i, key in enumerate(tensors)}
    for name in names:
        save({key: tensor.clone() for key, tensor in tensors.items() if places[key] == name}, folder / name)
    if count > 1:
        (folder / f"{whole}.index.json").write_text(json.dumps({"weight_map": places}))
    return [folder / name for name in names]


def test_old_spellings(tmp_path):
    old = {"architectures": ["LLaMAForCausalLM"], "tokenizer_class": "LLaMATokenizer", "pad_token_id": -1}
    buffers = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(40)}
    drop = ["rope_parameters", "dtype", "max_position_embeddings", "mlp_bias", "attention_bias"]
    assert_matches(load(rewritten("llama", tmp_path, lambda t: t | buffers, drop=drop, **old)), tiny("llama"))


def test_a_head_that_training_left_is_skipped(tmp_path):
    head = {"v_head.summary.weight": torch.ones(1, 240), "v_head.summary.bias": torch.ones(1)}
    assert_matches(load(rewritten("llama", tmp_path, lambda t: t | head)), tiny("llama"))


def test_ministrals_context_ends_where_its_queries_would_be_scaled():
    assert Checkpoint.open(str(tiny("ministral3").folder)).spec.context_length == CONTEXT


def test_config_with_a_byte_order_mark(tmp_path):
    config = edited_copy(tiny("llama").folder, tmp_path) / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig")
    assert_matches(load(tmp_path), tiny("llama"))


def test_sharded_safetensors(tmp_path):
    sharded(tmp_path, 3)
    assert_matches(load(tmp_path), tiny("llama"))


@pytest.mark.parametrize(("count", "zipped"), [(1, True), (3, True), (1, False)])
def test_pytorch_files_in_a_read_only_folder(count, zipped, tmp_path):
    def save(tensors, path):
        torch.save(tensors, path, _use_new_zipfile_serialization=zipped)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.iterdir()}

    sharded(tmp_path, count, "pytorch_model.bin", save)
    before = contents()
    for path in (*before, tmp_path):
        path.chmod(0o555)
    assert_matches(load(tmp_path), tiny("llama"))
    assert contents() == before


@pytest.mark.parametrize(("whole", "save"), [(WEIGHTS, save_file), ("pytorch_model.bin", torch.save)])
def test_weights_of_two_saves_are_refused(whole, save, tmp_path):
    shards = sharded(tmp_path, 3, whole, save)
    save(load_file(tiny("llama").folder / WEIGHTS), tmp_path / whole)
    with pytest.raises(StartupError, match=f"both {whole} and {whole}.index.json"):
        load(tmp_path)
    for shard in shards:
        shard.unlink()
    assert_matches(load(tmp_path), tiny("llama"))


def test_an_index_may_name_the_one_file(tmp_path):
    places = dict.fromkeys(load_file(edited_copy(tiny("llama").folder, tmp_path) / WEIGHTS), WEIGHTS)
    (tmp_path / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": places}))
    assert_matches(load(tmp_path), tiny("llama"))


def test_the_index_chooses_between_two_copies_of_a_tensor(tmp_path):
    first, last = sharded(tmp_path, 2)
    stale = {name: torch.zeros_like(tensor) for name, tensor in load_file(first).items()}
    save_file(stale | {name: tensor.clone() for name, tensor in load_file(last).items()}, last)
    assert_matches(load(tmp_path), tiny("llama"))


def test_a_folder_has_no_revisions():
    with pytest.raises(StartupError, match=r"--revision.*is a folder"):
        Checkpoint.open(str(tiny("llama").folder), "v2")


def test_a_pickle_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    sharded(
        tmp_path, 1, "pytorch_model.bin", lambda tensors, path: torch.save(tensors | {"x": Payload()}, path)
    )
    with pytest.raises(StartupError, match=r"pytorch_model.bin.*other than tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoints_own_code_never_runs(tmp_path):
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edited_copy(tiny("qwen1").folder, tmp_path, auto_map=code)
    (tmp_path / "custom.py").write_text("raise SystemExit('it ran')")
    assert_matches(load(tmp_path), tiny("qwen1"))


def test_the_model_outlives_its_files(tmp_path):
    model = load(edited_copy(tiny("llama").folder, tmp_path))
    (tmp_path / WEIGHTS).write_bytes(bytes((tmp_path / WEIGHTS).stat().st_size))
    assert_matches(model, tiny("llama"))


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "gemma3-multimodal", "gpt-neox", "flan-t5"])
def test_tensors_named_as_transformers_holds_them_in_memory(name, tmp_path):
    assert_matches(load(rewritten(name, tmp_path, lambda _: tiny(name).oracle.state_dict())), tiny(name))


@pytest.mark.parametrize("name", ["gpt2", "bloom", "gemma"])
def test_a_base_model_with_a_tied_head(name, tmp_path):
    folder = rewritten(name, tmp_path, lambda _: tiny(name).oracle.base_model.state_dict())
    assert_matches(load(folder), tiny(name))


@pytest.mark.parametrize("absent", ["lm_head.weight", "model.embed_tokens.weight", "nothing"])
def test_a_tied_head_is_stored_under_either_name_or_both_and_kept_once(absent, tmp_path):
    reference = tiny("llama-biased")
    model = load(
        rewritten("llama-biased", tmp_path, lambda _: without(absent)(reference.oracle.state_dict()))
    )
    assert_matches(model, reference)
    assert model.head.weight is model.embedding


def test_a_head_that_differs_from_its_embedding_is_not_tied(tmp_path):
    assert_matches(load(rewritten("llama", tmp_path, tie_word_embeddings=True)), tiny("llama"))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "lm_head.weight"),
        ("flan-t5", "lm_head.weight"),
        ("llama", "model.layers.1.self_attn.k_proj.weight"),
        ("qwen2", "model.layers.0.self_attn.v_proj.bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.4.w3.weight"),
    ],
)
def test_a_missing_tensor_is_named(name, tensor, tmp_path):
    with pytest.raises(StartupError, match=f"no tensor {tensor.removeprefix('model.')}"):
        load(rewritten(name, tmp_path, without(tensor)))


@pytest.mark.parametrize("tensor", ["model.layers.0.self_attn.q_proj.bias", "lm_head.bias", "score.weight"])
def test_an_unused_tensor_is_named(tensor, tmp_path):
    with pytest.raises(StartupError, match=f"holds {tensor}"):
        load(rewritten("llama", tmp_path, lambda tensors: tensors | {tensor: torch.ones(480)}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 1}, r"holds model.layers.1.* and 6 more"),
        ({"num_hidden_layers": 3}, r"no tensor layers.2"),
        ({"vocab_size": 600}, r"embed_tokens.weight \[517, 240\].*\[600, 240\]"),
        ({"num_key_value_heads": 1}, r"v_proj.weight \[160, 240\].*\[640, 240\]"),
        ({"num_key_value_heads": 6}, r"v_proj.weight \[160, 240\].*\[1440, 240\]"),
    ],
)
def test_a_config_of_another_model(settings, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        load(edited_copy(tiny("llama").folder, tmp_path, **settings))


@pytest.mark.parametrize("whole", [WEIGHTS, "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"),
            "is a Git LFS",
        ),
    ],
)
def test_a_bad_shard_is_named(whole, damage, cause, tmp_path):
    shard = sharded(tmp_path, 3, whole, save_file if whole == WEIGHTS else torch.save)[1]
    damage(shard)
    with pytest.raises(StartupError, match=f"{shard.name} {cause}"):
        load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_tensors_are_refused_even_if_the_config_is_silent(dtype, tmp_path):
    name = "model.layers.0.mlp.down_proj.weight"
    with pytest.raises(StartupError, match=f"{name} is {dtype}"):
        load(rewritten("llama", tmp_path, lambda tensors: tensors | {name: tensors[name].to(dtype)}))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, r"'mamba'.*Supported model types: .*llama"),
        ("llama", {"drop": ["model_type"]}, "Supported model types"),
        ("llama", {"model_type": "chatglm", "position_encoding_2d": True}, r"first-generation.*ChatGLM 2"),
        ("llama", {"quantization_config": {"quant_method": "hqq"}}, r"with hqq.*bfloat16"),
        ("chatglm3", {"quantization_bit": 4}, "quantized"),
        ("chatglm3", {"rope_ratio": 4}, "rope_ratio of 4"),
        ("chatglm3", {"pre_seq_len": 128}, "pre_seq_len"),
        ("qwen1", {"drop": ["kv_channels"]}, "kv_channels"),
        ("llama", {"hidden_act": "mish"}, r"'mish'.*silu"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"num_key_value_heads": 4}, "6 query heads"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("bloom", {"apply_residual_connection_post_layernorm": True}, "apply_residual"),
    ],
)
def test_an_unsupported_config_is_refused_on_opening(name, changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        Checkpoint.open(str(edited_copy(tiny(name).folder, tmp_path, **changes)))


def test_paths_that_hold_no_model(tmp_path):
    def refused(path, message):
        with pytest.raises(StartupError, match=message):
            load(path)

    config = tmp_path / "config.json"
    refused(tmp_path / "absent", "no folder")
    refused(tmp_path, "no config.json")
    config.write_text('{"model_type": "llama",}')
    refused(tmp_path, "not valid JSON")
    refused(config, "is a file")
    config.write_bytes((tiny("llama").folder / "config.json").read_bytes())
    refused(tmp_path, "no weights")


def test_weights_beyond_memory_are_refused_before_they_are_read(tmp_path):
    (edited_copy(tiny("llama").folder, tmp_path) / WEIGHTS).unlink()
    size = 4 * tiny("llama").oracle.num_parameters()
    with pytest.raises(StartupError, match=re.escape(f"{size / 2**20:.1f} MiB in float32")) as refusal:
        load(tmp_path, free_bytes=size - 1)
    assert f"--dtype bfloat16 they take {size / 2**21:.1f} MiB" in str(refusal.value)
    assert logprobs(load(tiny("llama").folder, free_bytes=size)).isfinite().all()


@pytest.mark.parametrize(
    ("generation", "config", "expected"),
    [
        ({"eos_token_id": [2, 30]}, 7, {2, 30}),
        ({"eos_token_id": 0}, 7, {0}),
        ({}, 7, {7}),
        (None, [7, 8], {7, 8}),
    ],
)
def test_eos_ids(generation, config, expected, tmp_path):
    file = edited_copy(tiny("llama").folder, tmp_path, eos_token_id=config) / "generation_config.json"
    file.unlink()
    if generation is not None:
        file.write_text(json.dumps(generation))
    checkpoint = Checkpoint.open(str(tmp_path))
    assert checkpoint.eos_ids == expected

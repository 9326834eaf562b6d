"""Each kind of memory through a real server, against transformers."""

import random
import re
import shutil

import grpc
import pytest
import torch
from safetensors.torch import load_file, save_file
from slotline.server.engine.runner import hardware
from slotline.server.engine.scheduler import admission

from tests.models.direct import edited_copy
from tests.models.test_families import error_ratio, oracle_logprobs, served_logprobs
from tests.models.tiny import VOCABULARY, tiny
from tests.serving import serve

from .test_whole_path import pool_of_nan  # noqa: F401

WINDOWS = "gemma3-five-to-one"
WITH_SNAPSHOTS = [WINDOWS, "qwen3.5", "qwen3.5-moe", "qwen3-next"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FIELDS = {"stopping": {"ignore_eos": True}, "output": {"logprobs": True}}


def ids(seed, count):
    rng = random.Random(seed)
    return [rng.randrange(3, VOCABULARY - 1) for _ in range(count)]


def serving(folder, device, slots, *flags):
    dtype = "float32" if device == "cpu" else "bfloat16"
    return serve(
        folder, "--device", device, "--dtype", dtype, "--kv-slots", slots, "--max-running", 8, *flags
    )


def together(server, prompts, new_tokens, **fields):
    calls = [server.submit(tokens={"ids": p}, max_new_tokens=new_tokens, **FIELDS | fields) for p in prompts]
    return [(prompt, call.result()) for prompt, call in zip(prompts, calls, strict=True)]


def assert_right(exchanges, name, device):
    model = tiny(name)
    if device == "cpu":
        expected = oracle_logprobs(exchanges, model)
        torch.testing.assert_close(served_logprobs(exchanges), expected, atol=1e-4, rtol=0)
    else:
        assert error_ratio(exchanges, exact=model, rounded=model.cast(torch.bfloat16)) <= 1.5


def abort_midway(server, prompt):
    """Whether it came in time: a GPU may finish first."""
    stream = server.stream(request_id="cut", tokens={"ids": prompt}, max_new_tokens=190, **FIELDS)
    next(stream)
    aborted = server.abort("cut").aborted
    assert server.is_idle()
    list(stream)
    return aborted


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *[
            (name, "cpu")
            for name in (*WITH_SNAPSHOTS, "gpt-oss", "gemma4-everything", "glm4-moe", "deepseek-v3")
        ],
        *[pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in WITH_SNAPSHOTS],
    ],
)
def test_bursts_turns_aborts_and_preemption(name, device, monkeypatch):
    monkeypatch.setattr(admission, "_FIRST_GUESS", 2)  # so that answers outgrow the pool
    system = ids(0, 150)
    with serving(tiny(name).folder, device, 400, "--step-tokens", 37 if device == "cpu" else 101) as server:
        # Each goes on for over 8 tokens, or its snapshot before its end would lie inside the system prompt.
        burst = together(server, [system + ids(n, 6 + 3 * n) for n in range(1, 9)], 3)
        assert sum(max(0, 150 - response.usage.cached_prompt_tokens) for _, response in burst) <= 2 * 150

        ((prompt, answer),) = first = together(server, [ids(9, 90)], 40)
        turns = together(server, [prompt[:-3] + ids(10, 20), [*prompt, *answer.token_ids, 5]], 5)
        without_snapshots = name in ("glm4-moe", "deepseek-v3")
        assert [r.usage.cached_prompt_tokens for _, r in turns] == [87 if without_snapshots else 82, 129]

        assert any(abort_midway(server, ids(11, 60)) for _ in range(20))
        after_abort = together(server, [ids(11, 60) + ids(12, 9), ids(13, 9)], 5)

        stopping = {"token_ids": [0], "min_new_tokens": 100, "ignore_eos": True}
        count = 6 if device == "cpu" else 40  # over 4,000 tokens, to judge the rounding by
        crowded = together(server, [ids(20 + n, 20 + n) for n in range(count)], 100, stopping=stopping)
        assert any(response.usage.preemptions for _, response in crowded)
        server.wait_until_idle()
    assert_right(burst + first + turns + after_abort + crowded, name, device)


def test_five_window_layers_in_six_hold_three_times_the_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "free_bytes", lambda device: 400 << 20)
    slots = {}
    for kinds in (["full_attention"] * 6, ["sliding_attention"] * 5 + ["full_attention"]):
        settings = {"layer_types": kinds, "sliding_window": 1024, "max_position_embeddings": 32768}
        with serve(edited_copy(tiny(WINDOWS).folder, tmp_path, **settings), "--device", "cpu") as server:
            slots[kinds[0]] = server.health().load.total_kv_slots
    assert slots["sliding_attention"] >= 3 * slots["full_attention"]


def test_windows_take_the_memory_that_fewer_kv_slots_leave(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "free_bytes", lambda device: 400 << 20)
    caplog.set_level("INFO", "slotline")
    edited_copy(tiny(WINDOWS).folder, tmp_path, sliding_window=1024, max_position_embeddings=32768)
    for flags in ((), ("--kv-slots", 2048)):
        with serve(tmp_path, "--device", "cpu", *flags):
            pass
    default, chosen = (int(n.replace(",", "")) for n in re.findall(r"([\d,]+) window slots", caplog.text))
    assert chosen > 1.9 * default


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("llama", "cpu"),
        (WINDOWS, "cpu"),
        ("qwen3.5", "cpu"),
        pytest.param("qwen3.5", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_nan_fails_its_own_request_alone(name, device, tmp_path):
    poison, weights = VOCABULARY - 1, load_file(tiny(name).folder / "model.safetensors")
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"].clone())
    weights["model.embed_tokens.weight"][poison] = torch.nan
    shutil.copytree(tiny(name).folder, tmp_path, dirs_exist_ok=True)
    save_file(weights, tmp_path / "model.safetensors")

    exchanges = []
    with serving(tmp_path, device, 1024, "--step-tokens", 101) as server:
        for seed in range(4):
            shared = ids(seed, 40)
            bad = server.submit(tokens={"ids": [*shared, poison]}, max_new_tokens=3, **FIELDS)
            if seed == 0:  # The others follow so closely that they may share its step.
                bad.exception()
            exchanges += together(server, [[*shared, 7], [*shared, 8]], 3)
            assert bad.code() == grpc.StatusCode.INTERNAL
        server.wait_until_idle()
    assert_right(exchanges, name, device)

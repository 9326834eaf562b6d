"""A random Llama through gRPC, on each way of running a step, against transformers."""

import copy
import os
import random
from contextlib import nullcontext

import pytest
import torch
from slotline.server import kernels
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.engine.options import EngineOptions
from slotline.server.engine.request import Outcome, Request
from slotline.server.engine.runner import graphs
from slotline.server.engine.runner.worker import Worker
from slotline.server.engine.startup import build_engine
from slotline.v1.inference_pb2 import FINISH_REASON_ABORTED
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

from tests.kernels.conftest import gpu  # noqa: F401
from tests.models.direct import poison
from tests.serving import joined, serve, wait_until

VOCABULARY = 1000
FOREVER = {"stopping": {"ignore_eos": True}, "output": {"logprobs": True}}
# cuDNN's attention compiles a plan for every new length.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def save_llama(folder, hidden, layers):
    """Its attention is sharp, so that positions matter. Its weights are exact in bfloat16."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=hidden, intermediate_size=3 * hidden, num_hidden_layers=layers,
        num_attention_heads=max(2, hidden // 128), num_key_value_heads=max(1, hidden // 512),
        max_position_embeddings=4096, initializer_range=1.3 * hidden**-0.5,
    )  # fmt: skip
    model = LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        noisy = parameter if parameter.ndim == 2 else parameter + 0.2 * torch.randn_like(parameter)
        parameter.data = noisy.bfloat16().float()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
@sdpa_kernel(WITHOUT_CUDNN)
def oracle(model, exchanges, skipped_positions=0):
    found = []
    for prompt, response in exchanges:
        ids = torch.tensor([[*prompt, *response.token_ids]], device=model.device)
        positions = torch.arange(ids.shape[1], device=model.device)[None]
        positions[:, len(prompt) :] += skipped_positions
        logits = model(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
        logprobs = logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        found.append(logprobs[len(prompt) - 1 - len(response.prompt_logprobs) :].cpu())
    return torch.cat(found)


def served(exchanges):
    return torch.tensor([one.logprob for _, r in exchanges for one in (*r.prompt_logprobs, *r.logprobs)])


def ids(rng, count):
    return [rng.randrange(3, VOCABULARY) for _ in range(count)]


def run_together(server, prompts, new_tokens, **fields):
    fields = FOREVER | {"sampling": {"temperature": 1, "top_p": 0.95}} | fields
    calls = [server.submit(tokens={"ids": p}, max_new_tokens=new_tokens, **fields) for p in prompts]
    return [(prompt, call.result()) for prompt, call in zip(prompts, calls, strict=True)]


@pytest.fixture(autouse=True)
def pool_of_nan(monkeypatch):
    allocate = Worker.allocate

    def poisoned(worker, sizes):
        allocate(worker, sizes)
        poison(worker)

    monkeypatch.setattr(Worker, "allocate", poisoned)


def check_in_float32(folder, prompts):
    model = save_llama(folder, hidden=32, layers=2)
    with serve(
        folder, "--device", "cpu", "--dtype", "float32", "--kv-slots", 600, "--max-running", 8
    ) as server:
        exchanges = run_together(server, prompts, 3)
    torch.testing.assert_close(served(exchanges), oracle(model, exchanges), atol=1e-4, rtol=0)


def test_a_cpu_reads_no_unwritten_slot(tmp_path):
    check_in_float32(tmp_path, [ids(random.Random(n), n) for n in (3, 17, 65)])


class DeadEnd:
    """A constraint that fails after three tokens."""

    tokens = 0

    def advance(self, token):
        self.tokens += 1

    @property
    def mask(self):
        assert self.tokens < 3, "a dead end"
        return b"\xff" * 4 * -(-VOCABULARY // 32)


def launch_steps_ahead(engine, monkeypatch):
    """As on a GPU: a step is launched before the one ahead of it is read."""
    monkeypatch.setattr(engine._runner, "asynchronous", True)
    monkeypatch.setattr(engine._runner, "phase", lambda name: nullcontext())
    monkeypatch.setattr(engine._runner, "thread_context", torch.inference_mode)


def test_a_constraint_that_fails_while_the_next_step_runs_fails_alone(tmp_path, monkeypatch):
    save_llama(tmp_path, hidden=32, layers=1)
    engine = build_engine(Checkpoint.open(str(tmp_path)), EngineOptions(device="cpu", kv_slots=128))
    launch_steps_ahead(engine, monkeypatch)
    plain, constrained, endings = Request([5, 6], 20), Request([7], 20, constraint=DeadEnd()), {}
    engine.submit(plain)
    engine.submit(constrained)
    engine.start(lambda report: endings.update(report.endings))
    wait_until(lambda: len(endings) == 2)
    engine.stop()
    assert (endings[plain].outcome, endings[constrained].outcome) == (Outcome.LENGTH, Outcome.FAILED)


@pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="Triton is not in interpreter mode")
def test_interpreted_kernels_on_padded_steps(tmp_path, monkeypatch, gpu):  # noqa: F811
    monkeypatch.setattr(kernels, "for_device", lambda device: gpu)
    monkeypatch.setattr(graphs.Direct, "size_for", lambda self, count: 1 << (count - 1).bit_length())
    monkeypatch.setattr("slotline.server.engine.runner.batch._SHARED_KEYS", 16)
    rng = random.Random(0)
    shared = ids(rng, 20)
    check_in_float32(
        tmp_path, [shared + ids(rng, n) for n in (1, 2, 3, 5, 4)] + [ids(rng, n) for n in (3, 17, 65)]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_graphs_are_as_accurate_as_transformers(tmp_path, monkeypatch, dtype):
    import triton

    model, rng = save_llama(tmp_path, hidden=1024, layers=4).cuda(), random.Random(0)
    system, paths = ids(rng, 700), {}
    flags = ("--kv-slots", 16384, "--max-running", 320, "--step-tokens", 2048)
    with serve(tmp_path, "--device", "cuda", "--dtype", dtype, *flags) as server:
        compiled = []
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )

        paths["one stream"] = run_together(server, [ids(rng, 17)], 300)
        paths["one long stream"] = run_together(server, [ids(rng, 3000)], 300)
        for count in (3, 16, 17, 60, 120, 300):
            paths[f"{count} streams"] = run_together(
                server, [ids(rng, rng.randint(1, 20)) for _ in range(count)], 30 + 300 // count
            )
        for count in (1, 16, 17, 70):
            prompts = [system + ids(rng, rng.randint(1, 40)) for _ in range(count)]
            paths[f"{count} with a prefix"] = run_together(server, prompts, 30 + 300 // count)
        assert all(r.usage.cached_prompt_tokens >= 700 for _, r in paths["70 with a prefix"])
        prompts = [ids(rng, count) for count in (1, 2, 16, 17, 257, 2500)]
        paths["scored prompts"] = run_together(
            server, prompts, 1, output={"logprobs": True, "prompt_logprobs": True}
        )

        prompts = [ids(rng, rng.randint(1, 300)) for _ in range(24)]
        streams = [
            server.stream(
                request_id=f"r{i}", tokens={"ids": prompt}, max_new_tokens=200 if i % 3 else 1500, **FOREVER
            )
            for i, prompt in enumerate(prompts)
        ]
        firsts, latecomers = [next(stream) for stream in streams], [ids(rng, 50) for _ in range(8)]
        calls = []
        for i, prompt in enumerate(
            latecomers
        ):  # each takes the slots and the row that an abort has just freed
            assert server.abort(f"r{3 * i}").aborted
            calls.append(server.submit(tokens={"ids": prompt}, max_new_tokens=40, **FOREVER))
        responses = [joined([first, *stream]) for first, stream in zip(firsts, streams, strict=True)]
        assert [r.finish_reason == FINISH_REASON_ABORTED for r in responses] == [True, False, False] * 8
        paths["aborts"] = list(
            zip(prompts + latecomers, responses + [call.result() for call in calls], strict=True)
        )

        # Admission expects these to stop early, and they outgrow the pool.
        stopping = {"token_ids": [0], "min_new_tokens": 900, "ignore_eos": True}
        paths["preemption"] = run_together(server, [ids(rng, 300) for _ in range(30)], 900, stopping=stopping)
        assert any(response.usage.preemptions for _, response in paths["preemption"])
        server.wait_until_idle()
        assert compiled == []

    rounded = copy.deepcopy(model).to(getattr(torch, dtype))
    rounded.model.rotary_emb = model.model.rotary_emb  # as from_pretrained leaves it: in float32
    for path, exchanges in paths.items():
        exact = oracle(model, exchanges)
        ours, theirs = (
            (found - exact).abs().mean() for found in (served(exchanges), oracle(rounded, exchanges))
        )
        print(f"{dtype}, {path}: mean error {ours:.4f}, {ours / theirs:.2f} times transformers'")
        assert ours <= 1.5 * theirs, path
        if path == "16 streams":  # the bound is tight enough to catch a position that is off by one
            assert (oracle(model, exchanges, skipped_positions=1) - exact).abs().mean() > 3 * theirs

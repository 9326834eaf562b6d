"""Compiles every kernel for a card that is not here: `python compile_for.py 90 [--all-shapes]`."""

import sys

import torch
import triton
from races import overwritten_operands
from slotline.server.kernels import gpu
from slotline.server.kernels.gpu import launch
from slotline.server.kernels.grouped import BITS, Grouped
from slotline.server.kernels.interface import (
    SAMPLING_WORDS,
    DeltaRule,
    Experts,
    Heads,
    Lora,
    Norm,
    Routing,
    RowState,
    Scoring,
    SigmoidRouting,
)
from slotline.server.kernels.quantized import FP8, Quantized
from triton.backends.compiler import GPUTarget

CARDS = {
    80: launch.Card(108, 163 << 10, 80),
    89: launch.Card(128, 99 << 10, 89),
    90: launch.Card(132, 227 << 10, 90),
    100: launch.Card(148, 227 << 10, 100),
    120: launch.Card(170, 99 << 10, 120),
}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


def attend(heads, scoring, dtype=torch.bfloat16, causal=True, count=64, kv=None):
    plan = gpu.plan_attention(ints(9), ints(4, 8192), ints(count), heads, causal)
    queries = empty(count, heads.query, heads.size, dtype=dtype)
    cache = empty(2, 9, *heads[1:], dtype=kv or dtype)
    gpu.attend(queries, cache, plan, scoring)


def mix_experts(count, experts):
    picks = gpu.route(empty(count, 128), Routing(127, 8, renormalize=True, shared=True))
    gpu.mix_experts(empty(count, 2048), picks, experts, empty(count, 2048))


def attend_latents(heads, dtype=torch.bfloat16, kv=None):
    plan = gpu.plan_attention(ints(9), ints(4, 8192), ints(64), Heads(heads, 1, 576), True)
    queries, cache = empty(64, heads, 576, dtype=dtype), empty(1, 9, 1, 576, dtype=kv or dtype)
    rotary, norm = empty(9, 64, dtype=torch.float32), Norm(empty(512, dtype=dtype), 1e-6)
    gpu.store_latents(queries[:, 0], queries[..., 512:], queries, cache, ints(64), ints(64), rotary, norm)
    gpu.attend_latents(queries, cache, plan, 0.1, 512)


def gated_delta(dtype):
    floats, norm = empty(32, dtype=torch.float32), Norm(empty(128, dtype=dtype), 1e-6)
    states = empty(2, 32, 128, 128, dtype=torch.float32), empty(2, 32, 3, 384, dtype=dtype)
    rule = DeltaRule(16, empty(4, 8192, dtype=dtype), floats, floats, norm)
    gpu.gated_delta(empty(64, 12352, dtype=dtype), *states, gpu.plan_states(ints(9), 4), rule)


def fp8(*shape):
    return Quantized(empty(*shape, dtype=FP8), empty(*shape[:-1], dtype=torch.float32))


def grouped(coding, group, scales, zeros=False):
    def matrix(*shape):
        *stacked, rows, depth = shape
        codes, table = (
            empty(*stacked, rows, depth * BITS[coding] // 16, dtype=torch.int16),
            (*stacked, depth // group, rows),
        )
        return Grouped(
            coding, codes, depth, group, empty(*table, dtype=scales), empty(*table) if zeros else None
        )

    return matrix


def launch_products(matrix, counts, expert_counts, all_shapes):
    norm = Norm(empty(4096), 1e-5)
    for count in (1, 8, 16, 32, 64, 128, 256, 1024, 8192) if all_shapes else counts:
        gpu.linear(empty(count, 4096), matrix(28672, 4096), norm=norm, activation="silu", gated=True)
        if all_shapes or count == 8:
            gpu.linear(empty(count, 14336), matrix(4096, 14336), residual=empty(count, 4096))
    experts = Experts(matrix(128, 1536, 2048), matrix(128, 2048, 768), "silu")
    for count in (1, 8, 512, 8192) if all_shapes else expert_counts:
        mix_experts(count, experts)


def launch_quantized(has_fp8, all_shapes):
    launch_products(grouped("int4", 128, torch.float16, zeros=True), (1, 8, 128, 256, 8192), (), all_shapes)
    launch_products(grouped("fp4", 32, torch.bfloat16), (), (1, 512), all_shapes)
    launch_products(grouped("fp8", 128, torch.float32), (16, 256), (), all_shapes)
    launch_products(grouped("int8", 128, torch.float16, zeros=True), (64,), (), all_shapes)
    if has_fp8:
        launch_products(fp8, (1, 16, 128, 8192), (), all_shapes)
        cache, scales = empty(2, 9, 8, 128, dtype=FP8), empty(2, dtype=torch.float32)
        gpu.rotate_and_store(empty(2, 6144), cache, ints(2), ints(2), cache_scales=scales)
        attend(Heads(32, 8, 128), Scoring(0.1), count=8192 if all_shapes else 1, kv=FP8)
        if all_shapes:
            attend(Heads(32, 4, 512), Scoring(1.0), kv=FP8)
            attend(Heads(16, 4, 256), Scoring(0.1, softcap=50.0), kv=FP8)
            attend(Heads(32, 8, 128), Scoring(0.1), kv=FP8)
            attend_latents(20, kv=FP8)


def launch_everything(all_shapes):
    rows = RowState(
        ints(2, 4, 64), ints(4), ints(4, 32000), empty(4, 32000, dtype=torch.float32), ints(4, 1000)
    )
    norm = Norm(empty(4096), 1e-5)
    gpu.feed(ints(6, 8), rows)
    for count in (1, 8, 16, 64, 128, 256, 8192):
        gpu.linear(empty(count, 4096), empty(28672, 4096), norm=norm, activation="silu", gated=True)
        gpu.linear(empty(count, 14336), empty(4096, 14336), residual=empty(count, 4096))
    for count in (8, 16):
        gpu.linear(empty(count, 4096), empty(6144, 4096), norm=norm)
    gpu.linear(empty(256, 4096), empty(16384, 4096), activation="silu")
    rotary, head_norm = empty(9, 128, dtype=torch.float32), Norm(empty(128), 1e-5)
    gpu.rotate_and_store(
        empty(2, 6144), empty(2, 9, 8, 128), ints(2), ints(2), rotary, (head_norm, head_norm)
    )
    gpu.sample(empty(2, 32000), ints(2, SAMPLING_WORDS), rows)
    experts = Experts(empty(128, 1536, 2048), empty(128, 2048, 768), "silu")
    for count in (1, 512, 8192) if all_shapes else (1, 2):
        mix_experts(count, experts)
    lora = Lora(empty(8, 128, 4096), empty(8, 128, 28672), ints(8), ints(8, 8, 2))
    for count in (64, 1024):
        gpu.add_lora(empty(count, 4096), empty(count, 28672), lora, ints(9), "silu", gated=True)
    gated_delta(torch.bfloat16)
    gpu.sigmoid_gate(empty(2, 4096), empty(2, 4096))
    attend(Heads(32, 8, 128), Scoring(0.1))
    attend(Heads(32, 8, 128), Scoring(0.1), count=8)
    attend(Heads(16, 8, 256), Scoring(0.1, softcap=50.0, window=4096))
    attend(Heads(32, 4, 512), Scoring(1.0, sinks=empty(32, dtype=torch.float32)))
    attend_latents(20)
    gpu.route_by_sigmoid(empty(2, 256), SigmoidRouting(empty(256, dtype=torch.float32), 8, 8, 4, True, 2.5))
    if all_shapes:
        attend_latents(16)
        attend_latents(128, torch.float32)
        attend(Heads(16, 2, 512), Scoring(1.0), torch.float32)
        gated_delta(torch.float32)
        attend(Heads(32, 8, 128), Scoring(0.1), count=8192)
        attend(Heads(16, 4, 256), Scoring(0.1), count=8192)
        attend(Heads(71, 1, 64), Scoring(0.1))
        attend(Heads(48, 1, 128), Scoring(0.1))
        attend(Heads(32, 1, 256), Scoring(0.1))
        attend(Heads(32, 32, 80), Scoring(0.1, slopes=empty(32, dtype=torch.float32)))
        attend(Heads(6, 6, 64), Scoring(1.0, distance_bias=empty(6, 257, dtype=torch.float32)), causal=False)
        attend(Heads(32, 8, 128), Scoring(0.1), torch.float32)
        attend(Heads(16, 8, 256), Scoring(0.1), torch.float32)


if __name__ == "__main__":
    card = CARDS[int(sys.argv[1])]
    launch.card = lambda: card
    triton.runtime.driver.set_active(AbsentDriver(int(sys.argv[1])))
    with launch.recording() as calls:
        launch_everything("--all-shapes" in sys.argv)
        launch_quantized(card.capability >= 89, "--all-shapes" in sys.argv)
    asynchronous = 0
    for call in dict.fromkeys(calls):
        compiled = call.compile()
        print(compiled.name, compiled.metadata.shared, flush=True)
        assert compiled.metadata.shared <= card.shared_memory, call
        if "wgmma" in compiled.asm["ptx"]:
            asynchronous += 1
            assert not overwritten_operands(compiled.asm["cubin"]), call
    assert bool(asynchronous) == (card.capability == 90)

"""Every family's shards add up to the whole model. Threads stand in for the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from slotline.server.checkpoints import reader, sharding
from slotline.server.checkpoints.checkpoint import Checkpoint
from slotline.server.errors import StartupError

from tests.models.direct import ANSWER, PROMPT, forward, load, logprobs
from tests.models.tiny import tiny


class ThreadRank:
    def __init__(self, rank, parts, barrier):
        self.rank, self.count, self._parts, self._barrier = rank, len(parts), parts, barrier

    def all_reduce(self, x):
        self._parts[self.rank] = x.clone()
        self._barrier.wait()
        x.copy_(sum(self._parts))
        self._barrier.wait()
        return x

    def broadcast(self, x):
        return self.all_reduce(x.zero_() if self.rank else x)


def load_shards(folder, count, **options):
    parts, barrier = [None] * count, threading.Barrier(count, timeout=60)
    return [load(folder, ranks=ThreadRank(rank, parts, barrier), **options) for rank in range(count)]


def sharded_logprobs(folder, count, **options):
    leader, *followers = load_shards(folder, count, **options)
    with ThreadPoolExecutor(count) as pool:
        following = [pool.submit(forward, follower) for follower in followers]
        found = logprobs(leader)
        assert all(future.result().isfinite().all() for future in following)
    return found


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama-biased", 2),
        ("gemma2", 2),  # norms after the sums
        ("qwen3-moe", 2),
        ("qwen3.5", 2),
        ("qwen3.5-moe", 2),
        ("qwen3-next", 2),  # inputs stored by key head
        ("gpt-oss", 2),  # sinks, and experts with biases and interleaved rows
        ("gemma4", 2),
        ("gemma4-everything", 2),  # inputs that only the leader can make, and two sums in one block
        ("glm4-moe", 2),
        ("deepseek-v3", 2),  # every rank has the whole latent vector
        ("deepseek-v3-plain", 2),
        ("mixtral", 6),  # three ranks to a KV head
        ("glm4", 2),  # rotary pairs reordered, and gate and up in one tensor
        ("chatglm3", 2),
        ("bloom", 3),  # ALiBi, and QKV stored head by head
        ("gpt2", 3),  # stored transposed
        ("starcoder", 3),  # one KV head
    ],
)
def test_shards_match_transformers(name, count):
    expected = tiny(name).logprobs(PROMPT, ANSWER)
    torch.testing.assert_close(sharded_logprobs(tiny(name).folder, count), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["llama-biased", "mixtral", "qwen3-next", "gpt-oss", "gemma4-everything", "deepseek-v3"]
)
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_quantized_shards_lose_no_more_than_the_quantized_whole(name, quantize):
    folder, expected = tiny(name).folder, tiny(name).logprobs(PROMPT, ANSWER)
    whole = (logprobs(load(folder, quantize=quantize)) - expected).abs().median()
    assert 0 < (sharded_logprobs(folder, 2, quantize=quantize) - expected).abs().median() < 1.1 * whole


def test_ranks_read_each_matrix_once_between_them(monkeypatch):
    copy, read = reader._Piece.copy, []

    def counted(piece, *arguments):
        values = copy(piece, *arguments)
        read.append(values.numel() * (values.ndim == 2))
        return values

    monkeypatch.setattr(reader._Piece, "copy", counted)
    load_shards(tiny("llama").folder, 2)
    assert sum(read) == sum(p.numel() for p in tiny("llama").oracle.parameters() if p.ndim == 2)


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [
        ("llama", 3, "These sizes can: 1, 2[.]"),
        ("mixtral", 3, "6 query heads, 2 KV heads.*These sizes can: 1, 2, 6[.]"),
        ("mixtral", 12, "These sizes can: 1, 2, 6[.]"),
        ("t5", 3, "encoder-decoders"),
    ],
)
def test_a_size_that_cannot_work_is_refused(name, count, message):
    with pytest.raises(StartupError, match=message):
        sharding.check_count(Checkpoint.open(str(tiny(name).folder)).spec, count)

"""The built-in workloads. Their lengths never change, so that figures compare; the seed picks the ids."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from slotline.v1.inference_pb2 import GenerateRequest, Tokens


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: list[GenerateRequest]


Ids = Callable[[int], list[int]]  # makes so many random token ids
Requests = list[tuple[list[int], int]]  # each one's prompt, and its number of new tokens


def _single(lengths: Random, ids: Ids) -> Requests:
    return [(ids(128), 256) for _ in range(4)]


def _few(lengths: Random, ids: Ids) -> Requests:
    return [(ids(lengths.randint(128, 512)), lengths.randint(256, 512)) for _ in range(16)]


def _chat(lengths: Random, ids: Ids) -> Requests:
    def length(mu: float, sigma: float) -> int:
        return min(max(round(lengths.lognormvariate(mu, sigma)), 4), 1024)

    return [(ids(length(4.9, 1.2)), length(5.2, 0.9)) for _ in range(1000)]


def _steady(lengths: Random, ids: Ids) -> Requests:
    return [(ids(lengths.randint(512, 1536)), lengths.randint(128, 384)) for _ in range(256)]


def _long(lengths: Random, ids: Ids) -> Requests:
    return [(ids(16384), 128) for _ in range(8)]


def _prefix(lengths: Random, ids: Ids) -> Requests:
    system = ids(2048)
    return [(system + ids(64), 64) for _ in range(512)]


def _agent(lengths: Random, ids: Ids) -> Requests:
    """Sixteen conversations on one system prompt. Each turn resends the one before, and adds to it."""
    conversations, requests = [ids(4096)] * 16, []
    for _ in range(8):
        conversations = [so_far + ids(lengths.randint(256, 1792)) for so_far in conversations]
        requests += [(prompt, lengths.randint(48, 144)) for prompt in conversations]
    return requests


# By name: the concurrency, and the requests.
SHAPES = {
    "single": (1, _single),
    "few": (8, _few),
    "chat": (1000, _chat),
    "steady": (64, _steady),
    "long": (8, _long),
    "prefix": (64, _prefix),
    "agent": (16, _agent),
}


def random_ids(draw: Random, vocab_size: int, count: int) -> list[int]:
    """Ordinary tokens: vocabularies keep their special ones at either end."""
    return draw.choices(range(min(1000, vocab_size // 2), min(32000, vocab_size)), k=count)


def built_in(name: str, vocab_size: int, seed: str) -> Workload:
    concurrency, make = SHAPES[name]
    requests = make(Random(name), partial(random_ids, Random(f"{name} {seed}"), vocab_size))
    return Workload(
        concurrency, [GenerateRequest(tokens=Tokens(ids=ids), max_new_tokens=new) for ids, new in requests]
    )

"""The built-in workloads. Their lengths never change, so that figures compare; the seed picks the ids."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from slotline.v1.inference_pb2 import GenerateRequest, Tokens


@dataclass(frozen=True)
class Workload:
    concurrency: int
    requests: list[GenerateRequest]


@dataclass(frozen=True)
class Shape:
    concurrency: int
    requests: int
    lengths: Callable[[Random], tuple[int, int]]  # a request's own prompt tokens, and its new tokens
    shared_prefix: int = 0


def _chat_lengths(draw: Random) -> tuple[int, int]:
    prompt, answer = draw.lognormvariate(4.9, 1.2), draw.lognormvariate(5.2, 0.9)
    return min(max(round(prompt), 4), 1024), min(max(round(answer), 4), 1024)


SHAPES = {
    "single": Shape(1, 4, lambda _: (128, 256)),
    "chat": Shape(1000, 1000, _chat_lengths),
    "steady": Shape(64, 256, lambda draw: (draw.randint(512, 1536), draw.randint(128, 384))),
    "long": Shape(8, 8, lambda _: (16384, 128)),
    "prefix": Shape(64, 512, lambda _: (64, 64), shared_prefix=2048),
}


def random_ids(draw: Random, vocab_size: int, count: int) -> list[int]:
    """Ordinary tokens: vocabularies keep their special ones at either end."""
    return draw.choices(range(min(1000, vocab_size // 2), min(32000, vocab_size)), k=count)


def built_in(name: str, vocab_size: int, seed: str) -> Workload:
    shape, lengths, ids = SHAPES[name], Random(name), Random(f"{name} {seed}")
    prefix = random_ids(ids, vocab_size, shape.shared_prefix)
    requests = []
    for _ in range(shape.requests):
        own, new = shape.lengths(lengths)
        prompt = Tokens(ids=prefix + random_ids(ids, vocab_size, own))
        requests.append(GenerateRequest(tokens=prompt, max_new_tokens=new))
    return Workload(shape.concurrency, requests)

"""Random requests, good and bad. `chance` is a seeded random.Random."""

import functools
import math

from slotline.v1 import inference_pb2 as pb

from tests import rough
from tests.soak.model import CONTEXT, VOCAB

_WORDS = ["sky", "sea", "one", "two", "龘", "🦒", "\n", "<|end|>"]
_PREFIXES = ["", "Answer briefly. " * 3, "Answer at length. " * 5]  # for the prefix cache to share
_BAD = [
    {},
    {"prompt": ""},
    {"prompt": "a" * (CONTEXT + 1)},
    {"prompt": "a", "max_new_tokens": CONTEXT},
    {"prompt": "a", "sampling": {"temperature": math.nan}},
    {"prompt": "a", "output": {"top_logprobs": 21}},
    {"prompt": "a", "constraint": {"regex": "("}},
    {"prompt": "a", "request_id": "two\nlines"},
    {"tokens": {"ids": [VOCAB]}},
    {"chat": {}},
]


def ordinary(chance):
    """Mostly short, so that the few long ones outrun the scheduler's estimate and cause preemptions."""
    request = _with_input(chance)
    request.max_new_tokens = chance.randint(60, 120) if chance.random() < 0.03 else chance.randint(1, 16)
    extras = [
        {},
        {"sampling": {"seed": chance.getrandbits(64), "top_k": 40, "top_p": 0.9}},
        {"sampling": {"temperature": 1, "repetition_penalty": 1.2, "logit_bias": {7: 2}}},
        {"sampling": {"temperature": 1}, "stopping": {"strings": ["e", "th"], "token_ids": [9]}},
        {"sampling": {"temperature": 1}, "constraint": {"regex": "[a-z]{4,12}"}},
        {"output": {"logprobs": True, "top_logprobs": 2}},
        {"output": {"prompt_logprobs": True}},
        {"priority": chance.choice([-1, 1]), "cache_salt": chance.choice(["a", "b"])},
    ]
    request.MergeFrom(pb.GenerateRequest(**chance.choice(extras)))
    return request


def long(chance):
    """It runs to the end of the context, unless its caller stops it."""
    request = _with_input(chance)
    request.stopping.ignore_eos = True
    return request


def bulky(chance):
    """Its answer takes many times a small flow-control window."""
    request = long(chance)
    request.max_new_tokens = 24
    request.output.MergeFrom(pb.OutputOptions(logprobs=True, top_logprobs=20))
    return request


def bad(chance):
    return pb.GenerateRequest(**chance.choice(_BAD))


def oversized(chance):
    """As bytes. The dearest to send and to refuse are the rarest."""
    return chance.choices(_oversized(), [200, 200, 4, 1, 1])[0]


@functools.cache
def _oversized():
    texts = [pb.GenerateRequest(prompt="a" * size).SerializeToString() for size in (2000, 3 << 20, 17 << 20)]
    return [rough.empty_messages(5000), *texts, rough.empty_messages(1_000_000)]


def http(chance):
    """A path and a body."""
    body = {"max_tokens": chance.randint(1, 12), "ignore_eos": True, "n": chance.choice([1, 1, 1, 2])}
    if chance.random() < 0.5:
        return rough.TEXT, body | {"prompt": _text(chance)}
    return rough.CHAT, body | {"messages": [{"role": "user", "content": _text(chance)}]}


def _text(chance):
    return chance.choice(_PREFIXES) + " ".join(chance.choices(_WORDS, k=chance.randint(1, 24)))


def _with_input(chance):
    text = _text(chance)
    inputs = [
        {"prompt": text},
        {"chat": {"messages": [{"role": "user", "content": text}]}},
        {"tokens": {"ids": chance.choices(range(VOCAB), k=chance.randint(1, 160))}},
    ]
    return pb.GenerateRequest(request_id=f"{chance.getrandbits(64):x}", **chance.choice(inputs))

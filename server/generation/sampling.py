"""Merges a caller's sampling choices with the checkpoint's defaults, and checks the result."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

from .. import limits
from ..engine.request import Sampling
from ..errors import StartupError, invalid
from .query import SamplingChoices

# Below this temperature, sampling cannot be told from greedy decoding, and dividing by it overflows.
_COLDEST = 1e-5
# Values are clamped to this size, and its inverse. It outweighs any logit, yet no sum or product of such
# values overflows float32.
_HUGE = 1e9

_RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: 0 <= value < math.inf, "finite, and 0 or more"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: value >= 0, "0 or more"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: 0 < value < math.inf, "finite, and above 0"),
    "presence_penalty": (math.isfinite, "finite"),
    "frequency_penalty": (math.isfinite, "finite"),
}


def checkpoint_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    samples = generation_config.get("do_sample")
    unused = () if samples else ("temperature", "top_p", "top_k")
    defaults = {"temperature": 1.0} if samples else {}
    for name, (allows, rule) in _RANGES.items():
        value = generation_config.get(name)
        if value is None or name in unused or (name, value) == ("top_k", -1):  # a common spelling of "off"
            continue
        if not isinstance(value, int | float) or not allows(value):
            raise StartupError(
                f"The checkpoint's generation setting {name} is {value!r}. Make it a number, {rule}."
            )
        defaults[name] = value
    return defaults


def resolve(
    choices: SamplingChoices, defaults: Mapping[str, float], own_bias: Mapping[int, float], vocab_size: int
) -> Sampling:
    """`own_bias` is the checkpoint's, to which the caller's is added."""
    values = dict(defaults)
    for name, (allows, rule) in _RANGES.items():
        if (value := getattr(choices, name)) is not None:
            if not allows(value):
                raise invalid(f"sampling.{name}", f"is {value:g}; it must be {rule}")
            values[name] = value

    if choices.seed is not None and not 0 <= choices.seed < 1 << 64:
        raise invalid("sampling.seed", "must be from 0 to 2^64 - 1")
    implies_sampling = (choices.top_p, choices.top_k, choices.min_p, choices.seed) != (None,) * 4
    temperature = values.get("temperature", 1.0 if implies_sampling else 0.0)
    top_k = int(values.get("top_k", 0))
    return Sampling(
        temperature=0.0 if temperature < _COLDEST else min(temperature, _HUGE),
        top_p=max(values.get("top_p", 1.0), 1 / _HUGE),
        top_k=top_k if top_k < vocab_size else 0,
        min_p=values.get("min_p", 0.0),
        repetition_penalty=max(_clamp(values.get("repetition_penalty", 1.0)), 1 / _HUGE),
        presence_penalty=_clamp(values.get("presence_penalty", 0.0)),
        frequency_penalty=_clamp(values.get("frequency_penalty", 0.0)),
        # 53 bits survive a trip through JSON and JavaScript.
        seed=random.getrandbits(53) if choices.seed is None else choices.seed,
        logit_bias=_logit_bias(choices.logit_bias, own_bias, vocab_size),
    )


def _logit_bias(bias: Mapping[int, float], own: Mapping[int, float], vocab_size: int) -> dict[int, float]:
    if not bias and not own:
        return {}
    limits.check_count("sampling.logit_bias", bias, limits.LISTED_IDS)
    limits.check_token_ids("sampling.logit_bias", bias.keys(), vocab_size)
    if not all(map(math.isfinite, bias.values())):
        raise invalid("sampling.logit_bias", "must be finite; -100 is enough to ban a token")
    return {token: _clamp(bias.get(token, 0) + own.get(token, 0)) for token in {*bias, *own}}


def _clamp(value: float) -> float:
    return max(-_HUGE, min(value, _HUGE))

"""What a checkpoint's generation settings ask of every answer. transformers defines their meaning."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError, field_validator

from ..errors import StartupError
from .bans import Bans
from .query import SAMPLING_RANGES

log = logging.getLogger(__name__)

# Settings that change transformers' answers and not ours, each with the value at which it does nothing.
_NOT_APPLIED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "force_words_ids": None,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
    # It counts the prompt, and old releases of transformers wrote this default into every config.json.
    "max_length": 20,
}

_Tokens = Annotated[tuple[int, ...], Field(min_length=1)]


class _Settings(BaseModel):
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Tokens] = []
    sequence_bias: list[tuple[_Tokens, Annotated[float, Field(ge=-math.inf)]]] = []  # anything but NaN
    no_repeat_ngram_size: NonNegativeInt = 0
    min_new_tokens: NonNegativeInt = 0
    min_length: NonNegativeInt = 0
    max_new_tokens: PositiveInt | None = None
    stop_strings: list[Annotated[str, Field(min_length=1)]] = []

    @field_validator("stop_strings", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Defaults:
    def __init__(
        self, config: Mapping[str, Any], vocab_size: int, eos_ids: frozenset[int], has_tokenizer: bool
    ) -> None:
        config = {name: value for name, value in config.items() if value is not None}
        self._settings = settings = _validate(config)
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self.sampling = sampling_defaults(config)
        self.max_new_tokens = settings.max_new_tokens
        self.stop_strings = settings.stop_strings if has_tokenizer else []

        # A token that is always banned is only a bias, which needs no work at each step.
        words = [word for word in settings.bad_words_ids if not (len(word) == 1 and word[0] in eos_ids)]
        words += [word for word, bias in settings.sequence_bias if bias == -math.inf]
        biases = {word[0]: bias for word, bias in settings.sequence_bias if len(word) == 1}
        banned = [*settings.suppress_tokens, *(word[0] for word in words if len(word) == 1)]
        biases |= dict.fromkeys(banned, -math.inf)
        self.logit_bias = {token: bias for token, bias in biases.items() if 0 <= token < vocab_size}
        self._phrases = [word for word in words if len(word) > 1]

        left = [name for name, neutral in _NOT_APPLIED.items() if config.get(name, neutral) != neutral]
        if any(len(word) > 1 and bias > -math.inf for word, bias in settings.sequence_bias):
            left.append("sequence_bias")
        if settings.stop_strings and not has_tokenizer:
            left.append("stop_strings")
        if left:
            named = ", ".join(f"{name}={config[name]!r:.40}" for name in left)
            log.warning("These generation settings of the checkpoint are not applied: %s", named)

    def bans(self, context: Sequence[int]) -> Bans | None:
        """The bans that depend on what has been written, if any. `context` is what the decoder continues."""
        settings = self._settings
        least = settings.min_new_tokens or max(settings.min_length - len(context), 0)
        if not (settings.begin_suppress_tokens or least or self._phrases or settings.no_repeat_ngram_size):
            return None
        early = dict.fromkeys(settings.begin_suppress_tokens, 1)
        early |= dict.fromkeys(self._eos_ids if least else (), least)
        return Bans(context, self._vocab_size, early, self._phrases, settings.no_repeat_ngram_size)


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, float]:
    samples = generation_config.get("do_sample")
    unused = () if samples else ("temperature", "top_p", "top_k")
    defaults = {"temperature": 1.0} if samples else {}
    for name, (allows, rule) in SAMPLING_RANGES.items():
        value = generation_config.get(name)
        if value is None or name in unused or (name, value) == ("top_k", -1):  # a common spelling of "off"
            continue
        if not isinstance(value, int | float) or not allows(value):
            raise StartupError(
                f"The checkpoint's generation setting {name} is {value!r}. Make it a number, {rule}."
            )
        defaults[name] = value
    return defaults


def _validate(config: Mapping[str, Any]) -> _Settings:
    try:
        return _Settings.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(
            f"The checkpoint's generation setting {first['loc'][0]} is not valid. {first['msg']}."
        ) from error

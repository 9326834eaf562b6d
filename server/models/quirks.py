"""What a family's published checkpoints leave unsaid, or say wrongly. A family lists its own as `QUIRKS`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transformers import PreTrainedConfig

from .config import parse_config


@dataclass(frozen=True)
class Quirks:
    # Reads the content of config.json, and may refuse it.
    parse_config: Callable[[dict[str, Any]], PreTrainedConfig] = parse_config

    # A tokenizer of one of these classes takes the quirks below with it to a model of any family.
    tokenizer_classes: tuple[str, ...] = ()
    # Given the content of tokenizer_config.json and the names of the tokenizer's files, the keys to replace.
    tokenizer_settings: Callable[[dict[str, Any], Collection[str]], dict[str, Any]] = lambda *_: {}
    # Corrects a `tokenizers.Tokenizer` in place.
    repair_tokenizer: Callable[[Any], None] = lambda _: None
    # Tokens that end a turn, where the tokenizer has them.
    turn_ends: tuple[str, ...] = ()
    # Given a tokenizer in Python code, the special tokens of which it does not tell transformers.
    special_tokens: Callable[[Any], Iterable[str]] = lambda _: ()
    # The arguments with which its `tokenize` reads those as plain text.
    plain_text_arguments: Mapping[str, Any] = field(default_factory=dict)

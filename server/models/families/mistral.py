"""Mistral: Llama with a sliding window."""

from typing import Any

from tokenizers import Regex, pre_tokenizers

from ..quirks import Quirks
from ..spec import Attention, DecoderSpec, Layer
from ..tensor_names import TensorNames
from . import llama

# How Tekken, Mistral's byte-level tokenizer, splits text before it merges: the pattern in tekken.json.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def spec(config: Any) -> DecoderSpec:
    rotary, dense = llama.rotary(config), llama.dense(config)
    return llama.outline(config, (Layer(Attention(rotary, window=w), dense) for w in llama.windows(config)))


def tensor_names(config: Any) -> TensorNames:
    return llama.tensor_names(config)


def _repair_tokenizer(backend: Any) -> None:
    """Mistral Small 3's tokenizer.json was converted from Tekken with GPT-4's pattern in place of its own.

    transformers' `fix_mistral_regex` goes by config.json, so it misses a fine-tune that was saved since.
    """
    # Tekken has 1,000 special tokens, and then the bytes in order. Only GPT-4's pattern names contractions.
    is_tekken = [backend.id_to_token(1000 + byte) for byte in (0, ord("A"), 255)] == ["Ā", "A", "ÿ"]
    if is_tekken and "'ve|'m|'ll" in repr(backend.pre_tokenizer):
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_TEKKEN_PATTERN), behavior="isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )


QUIRKS = Quirks(tokenizer_settings=llama.QUIRKS.tokenizer_settings, repair_tokenizer=_repair_tokenizer)

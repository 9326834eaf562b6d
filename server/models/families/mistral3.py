"""The text model of Mistral Small 3.1 and later, and of Ministral 3, whose checkpoints also take images."""

from dataclasses import replace
from typing import Any

from ...errors import StartupError
from ..config import parse_config
from ..spec import DecoderSpec
from ..tensor_names import TensorNames
from . import llama, mistral


def spec(config: Any) -> DecoderSpec:
    whole, rope = mistral.spec(config), config.rope_parameters
    if not rope.get("llama_4_scaling_beta"):
        return whole
    # Past this length the model scales its queries by their position, so the context ends there.
    return replace(whole, context_length=min(whole.context_length, rope["original_max_position_embeddings"]))


def tensor_names(config: Any) -> TensorNames:
    return TensorNames(llama.PARTS, r"(model\.|language_model\.)+", r"vision_tower\.|multi_modal_projector\.")


def _parse_config(settings: dict[str, Any]) -> Any:
    config = parse_config(settings)
    text = config.get_text_config()
    if text.model_type not in ("mistral", "ministral3"):
        raise StartupError(f"Mistral 3 with a text model of type {text.model_type!r} is not supported.")
    text.tie_word_embeddings |= config.tie_word_embeddings  # The head belongs to the whole.
    return config


QUIRKS = replace(mistral.QUIRKS, parse_config=_parse_config)

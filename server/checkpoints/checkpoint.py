"""A model's settings, read and checked before any of its weights."""

import logging
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig

from ..errors import StartupError
from ..models.families import FAMILIES, quirks_of
from ..models.spec import DecoderSpec, EncoderDecoderSpec
from ..models.tensor_names import TensorNames
from .files import Files
from .formats import format_of
from .formats.format import Format

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    source: str
    config: PreTrainedConfig
    generation_config: dict[str, Any]  # generation_config.json, or else all of config.json
    eos_ids: frozenset[int]  # those that the configs name; the tokenizer may know more
    spec: DecoderSpec | EncoderDecoderSpec
    tensor_names: TensorNames
    format: Format | None  # if it is quantized
    files: Files

    @classmethod
    def open(cls, name_or_folder: str, revision: str | None = None) -> "Checkpoint":
        files = Files.open(name_or_folder, revision)
        if not files.has("config.json"):
            raise StartupError(
                f"{files.folder} has no config.json. Give the folder that `save_pretrained` wrote; "
                "merge an adapter into its base model first."
            )
        settings = files.json("config.json")
        _refuse_unsupported(name_or_folder, settings)
        format = format_of(files, settings)
        family = FAMILIES[settings["model_type"]]
        generation = _generation_config(files, settings)
        try:
            config = quirks_of(settings["model_type"]).parse_config(settings)
            text = config.get_text_config() if hasattr(config, "text_config") else config
            # A multimodal config may state these at either level.
            config.dtype = config.dtype or text.dtype
            if settings.get("tie_word_embeddings"):
                text.tie_word_embeddings = True
            spec, tensor_names = family.spec(text), family.tensor_names(text)
        except StartupError:
            raise
        except Exception as error:  # transformers' validators raise several kinds
            raise StartupError(f"The config.json of {name_or_folder} is not valid: {error}") from error
        eos_ids = _eos_ids(generation, settings, vars(text))
        if files.has("adapter_config.json"):
            log.warning(
                "%s holds an adapter, which is not applied: only the full weights beside it are served. "
                "To serve the fine-tune, merge the adapter into them.",
                name_or_folder,
            )
        return cls(name_or_folder, config, generation, eos_ids, spec, tensor_names, format, files)


def _refuse_unsupported(source: str, settings: dict[str, Any]) -> None:
    model_type = settings.get("model_type")
    supported = f"Supported model types: {', '.join(sorted(FAMILIES))}."
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(f"{source} has the model_type {model_type!r}, which is not supported. {supported}")


def _generation_config(files: Files, settings: dict[str, Any]) -> dict[str, Any]:
    if files.has("generation_config.json"):
        return files.json("generation_config.json")
    stated = {name: value for name, value in settings.items() if value is not None}
    text = settings.get("text_config")
    return text | stated if isinstance(text, dict) else stated


def _eos_ids(*places: dict[str, Any]) -> frozenset[int]:
    """The first place that names any decides."""
    for place in places:
        if (found := place.get("eos_token_id")) is not None:
            ids = found if isinstance(found, list) else [found]
            if not all(isinstance(token, int) for token in ids):
                raise StartupError(f"eos_token_id must be a token id or a list of them, not {found!r}.")
            return frozenset(ids)
    return frozenset()

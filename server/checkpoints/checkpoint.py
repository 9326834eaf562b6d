"""A model's settings, read and checked before any of its weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..errors import StartupError
from ..models.families import FAMILIES, quirks_of
from ..models.spec import DecoderSpec, EncoderSpec, Pooling, Spec
from ..models.tensor_names import TensorNames
from ..models.vision import Vision
from . import peft
from .dtypes import choose_dtype
from .files import Files
from .formats import format_of
from .formats.format import Format
from .pooling import read_pooling


@dataclass(frozen=True)
class Checkpoint:
    source: str
    config: PreTrainedConfig
    generation_config: dict[str, Any]  # generation_config.json, or else all of config.json
    eos_ids: frozenset[int]  # those that the configs name; the tokenizer may know more
    spec: Spec
    tensor_names: TensorNames
    format: Format | None  # if it is quantized
    files: Files
    pooling: Pooling | None = None  # if it embeds or reranks
    adapter: Files | None = None  # if that is what was named: all else here is its base
    vision: Vision | None = None  # if it sees

    @classmethod
    def open(cls, name_or_folder: str, revision: str | None = None, images: bool = True) -> "Checkpoint":
        files = Files.open(name_or_folder, revision, ("config.json", peft.CONFIG))
        if not files.has(peft.CONFIG):
            return cls._of(files, images)
        # As in transformers, full weights beside an adapter are its base.
        if not (files.has("config.json") and files.matching("model*.safetensors", "pytorch_model*.bin")):
            return replace(cls._of(_base_of(files), images), adapter=files)
        return replace(cls._of(files, images), adapter=files if peft.weights_file(files) else None)

    @classmethod
    def _of(cls, files: Files, images: bool) -> "Checkpoint":
        name_or_folder = files.source
        if not files.has("config.json"):
            raise StartupError(
                f"{files.folder} has no config.json. Give the folder that `save_pretrained` wrote."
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
            if settings.get("tie_word_embeddings") or not hasattr(text, "tie_word_embeddings"):
                text.tie_word_embeddings = bool(settings.get("tie_word_embeddings"))
            spec, tensor_names = family.spec(text), family.tensor_names(text)
            if pooling := read_pooling(files, text, spec):  # It needs no head, and may have none.
                spec = replace(spec, tied_head=True)
            vision, sees = None, getattr(family, "vision", None)
            if (
                images
                and sees
                and not pooling
                and getattr(config, "vision_config", None)
                and _image_settings(files)
            ):
                assert isinstance(spec, DecoderSpec)
                vision = sees(config, spec)
                spec = vision.spec
        except StartupError:
            raise
        except Exception as error:  # transformers' validators raise several kinds
            raise StartupError(f"The config.json of {name_or_folder} is not valid: {error}") from error
        eos_ids = _eos_ids(generation, settings, vars(text))
        return cls(
            name_or_folder,
            config,
            generation,
            eos_ids,
            spec,
            tensor_names,
            format,
            files,
            pooling,
            vision=vision,
        )

    def image_settings(self) -> dict[str, Any]:
        return _image_settings(self.files)

    def dtype(self, name: str, device: torch.device) -> torch.dtype:
        """`name` is the operator's choice, or "auto"."""
        saved = self.config.dtype
        if isinstance(self.spec, EncoderSpec) and saved != torch.bfloat16:
            saved = torch.float16  # Its activations are normed after every block, so precision matters more.
        return choose_dtype(name, saved, self.spec.overflows_float16, device)


def _image_settings(files: Files) -> dict[str, Any]:
    """transformers 5 saves them inside the processor's file, and earlier versions in one of their own."""
    newer, older = map(files.optional_json, ("processor_config.json", "preprocessor_config.json"))
    return newer.get("image_processor") or older


def _base_of(adapter: Files) -> Files:
    config = adapter.json(peft.CONFIG)
    try:
        return Files.open(str(config.get("base_model_name_or_path")), config.get("revision"))
    except StartupError as error:
        remedy = f"Correct base_model_name_or_path in its {peft.CONFIG}, or serve the base with --lora-dir."
        raise StartupError(
            f"{adapter.source} is an adapter, and its base cannot be opened. {error} {remedy}"
        ) from error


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

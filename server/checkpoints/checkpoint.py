"""A model's settings, read and checked before any of its weights."""

import copy
from dataclasses import dataclass
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from ..errors import StartupError
from ..models.families import FAMILIES
from ..models.spec import DecoderSpec, EncoderDecoderSpec
from ..models.tensor_names import TensorNames
from .files import Files
from .fp8 import Fp8Format, fp8_format


@dataclass(frozen=True)
class Checkpoint:
    source: str
    revision: str | None
    config: PreTrainedConfig
    generation_config: dict[str, Any]
    eos_ids: frozenset[int]
    spec: DecoderSpec | EncoderDecoderSpec
    tensor_names: TensorNames
    fp8: Fp8Format | None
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
        fp8 = fp8_format(name_or_folder, settings)
        family = FAMILIES[settings["model_type"]]
        generation = files.json("generation_config.json") if files.has("generation_config.json") else {}
        try:
            config = _parse(settings)
            text = config.get_text_config() if hasattr(config, "text_config") else config
            spec, tensor_names = family.spec(text), family.tensor_names(text)
        except StartupError:
            raise
        except Exception as error:  # transformers' validators raise several kinds
            raise StartupError(f"The config.json of {name_or_folder} is not valid: {error}") from error
        eos_ids = _eos_ids(generation, settings, vars(text))
        return cls(name_or_folder, revision, config, generation, eos_ids, spec, tensor_names, fp8, files)

    def has_file(self, name: str) -> bool:
        return self.files.has(name)


def _refuse_unsupported(source: str, settings: dict[str, Any]) -> None:
    model_type = settings.get("model_type")
    supported = f"Supported model types: {', '.join(sorted(FAMILIES))}."
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise StartupError(f"{source} has the model_type {model_type!r}, which is not supported. {supported}")
    if model_type == "chatglm" and "padded_vocab_size" not in settings:
        raise StartupError(
            f"{source} is a first-generation ChatGLM, which is not supported: use ChatGLM 2 or 3. {supported}"
        )


def _parse(settings: dict[str, Any]) -> PreTrainedConfig:
    """A type that transformers has no class for gets a plain config: a checkpoint's own code never runs."""
    model_type = settings["model_type"]
    # The mapping is lazy, and its `get` finds nothing.
    kind = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    arguments = copy.deepcopy(settings)
    if model_type == "phi3" and (scaling := arguments.get("rope_scaling")) and scaling.get("type") == "su":
        scaling["type"] = "longrope"  # transformers 5.17 fails on the name in Phi-3's first releases
    config: PreTrainedConfig = kind(**arguments)
    if "tie_word_embeddings" in settings:  # T5's class overwrites it, which would hide a missing head
        config.tie_word_embeddings = settings["tie_word_embeddings"]
    return config


def _eos_ids(*places: dict[str, Any]) -> frozenset[int]:
    """The first place that names any decides."""
    for place in places:
        if (found := place.get("eos_token_id")) is not None:
            ids = found if isinstance(found, list) else [found]
            if not all(isinstance(token, int) for token in ids):
                raise StartupError(f"eos_token_id must be a token id or a list of them, not {found!r}.")
            return frozenset(ids)
    return frozenset()

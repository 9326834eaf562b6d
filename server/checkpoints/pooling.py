"""Whether a checkpoint embeds or reranks, and how: from its config and its sentence-transformers files."""

from typing import Any

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError

from ..errors import StartupError
from ..models.spec import DecoderSpec, EncoderSpec, Pooling, Spec, require
from .files import Files

_OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}


class _Module(BaseModel):
    type: str
    path: str


class _Settings(BaseModel):
    """Those of three files, which have no name in common."""

    model_max_length: float | None = None
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


def read_pooling(files: Files, config: Any, spec: Spec) -> Pooling | None:
    """None for a model that generates."""
    try:
        listed = TypeAdapter(list[_Module]).validate_json(
            files.text("modules.json") if files.has("modules.json") else "[]"
        )
        modules = {module.type.rpartition(".")[2]: module.path for module in listed}
        if "Pooling" not in modules and not isinstance(spec, EncoderSpec):
            return None
        length = files.optional_json("tokenizer_config.json").get("model_max_length")
        own = files.optional_json("sentence_bert_config.json")
        own |= files.optional_json("config_sentence_transformers.json")
        settings = _Settings.model_validate(own | {"model_max_length": length})
    except ValidationError as error:
        raise StartupError(
            f"The sentence-transformers files of {files.source} are not valid: {error}"
        ) from error
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise StartupError(
            f"{files.source} has a {min(others)} module in modules.json, which is not supported."
        )

    prompts = {name: text or "" for name, text in settings.prompts.items()}
    if settings.default_prompt_name:
        prompts[""] = prompts[settings.default_prompt_name]
    mode: Any = "mean"  # as sentence-transformers takes a plain encoder
    if "Pooling" in modules:
        mode = _mode(files, f"{modules['Pooling']}/config.json", has_prompts=any(prompts.values()))
    elif any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
        if config.num_labels != 1:
            raise StartupError(f"{files.source} has {config.num_labels} labels. A reranker must have one.")
        mode = "score"
    if not isinstance(spec, EncoderSpec):
        require(config, is_causal=True, use_bidirectional_attention=False)
        if mode != "lasttoken" or not isinstance(spec, DecoderSpec):
            raise StartupError(
                f"{files.source} pools by {mode}. Only BERT and RoBERTa encoders may, and decoders must pool "
                "their last token."
            )
    longest = settings.max_seq_length or int(
        min(settings.model_max_length or spec.context_length, spec.context_length)
    )
    return Pooling(mode, "Normalize" in modules, longest, settings.do_lower_case, prompts)


def _mode(files: Files, name: str, has_prompts: bool) -> str:
    settings = files.json(name)
    switches = [
        key.removeprefix("pooling_mode_")
        for key in settings
        if key.startswith("pooling_mode_") and settings[key]
    ]
    modes = settings.get("pooling_mode") or [_OLD_MODES.get(switch, switch) for switch in switches]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in ("cls", "mean", "max", "lasttoken"):
        raise StartupError(f"{name} pools by {mode or 'nothing'}. Supported: cls, mean, max or lasttoken.")
    if has_prompts and mode != "lasttoken" and not settings.get("include_prompt", True):
        raise StartupError(f"{name} sets include_prompt to false, which is not supported.")
    return mode

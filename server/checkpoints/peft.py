"""Reads a LoRA adapter as PEFT saves it. What would change the model in any other way is refused by name."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError
from torch import Tensor

from ..errors import BadAdapterError, StartupError, quote
from .files import Files
from .tensor_files import TensorFiles

CONFIG = "adapter_config.json"
WEIGHTS = {"adapter_model.safetensors": "model.safetensors", "adapter_model.bin": "pytorch_model.bin"}
_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_UNSUPPORTED = re.compile(
    r"use_(?!rslora)\w+|(?!eva_|megatron_|runtime_)\w+_config|modules_to_save|lora_bias|layer_replication"
    r"|trainable_token_indices|target_parameters|alora_invocation_tokens"
)
_KEEP_THE_BASE = (
    True,
    False,
    "gaussian",
    "eva",
    "orthogonal",
)  # Other initializations also change its weights.


class Term(NamedTuple):
    """A module gains scale * up @ down."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float


class _Config(BaseModel):
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = {}
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] = {}


def weights_file(files: Files) -> str | None:
    return next(filter(files.has, WEIGHTS), None)


def largest_rank(files: Files) -> int:
    config = _read_config(files)
    return max(config.r, *config.rank_pattern.values(), 1)


@contextmanager
def open_terms(files: Files) -> Iterator[dict[str, Term]]:
    """By module. They map a private copy, as a file that shrinks while mapped kills the process."""
    config = _read_config(files)
    if (name := weights_file(files)) is None:
        raise BadAdapterError(f"has no {next(iter(WEIGHTS))}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            shutil.copyfile(files.path(name), Path(folder, WEIGHTS[name]))
            stored = TensorFiles(Files(folder, Path(folder)))
        except (StartupError, OSError) as error:
            raise BadAdapterError(f"has an {name} that is incomplete, damaged or unreadable") from error
        halves: dict[str, dict[str, Tensor]] = {}
        for key in stored.paths:
            if not (match := _TENSOR.fullmatch(key)):
                raise BadAdapterError(
                    f"holds {quote(key, limit=200)}, and only LoRA's own matrices are supported"
                )
            halves.setdefault(match[1], {})[match[2]] = stored.read(key)
        if not halves:
            raise BadAdapterError("holds no tensor")
        yield {module: _term(module, pair, config) for module, pair in halves.items()}


def _read_config(files: Files) -> _Config:
    try:
        settings = {name: value for name, value in files.json(CONFIG).items() if value is not None}
        config = _Config.model_validate(settings)
    except StartupError as error:
        raise BadAdapterError(f"has no readable {CONFIG}") from error
    except ValidationError as error:
        raise BadAdapterError(f"has an invalid {error.errors()[0]['loc'][0]} in its {CONFIG}") from error
    allowed: dict[str, tuple[Any, ...]] = {
        "peft_type": ("LORA",),
        "bias": ("none",),
        "init_lora_weights": _KEEP_THE_BASE,
    }
    for name, value in settings.items():
        if value not in allowed[name] if name in allowed else value and _UNSUPPORTED.fullmatch(name):
            raise BadAdapterError(
                f"sets {name} to {quote(str(value))}, which is not supported: merge it instead"
            )
    return config


def _term(module: str, pair: dict[str, Tensor], config: _Config) -> Term:
    def own(patterns: dict[re.Pattern[str], Any], default: float) -> Any:
        fits = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key.pattern})$", module))
        return next(fits, default)

    rank, alpha = own(config.rank_pattern, config.r), own(config.alpha_pattern, config.lora_alpha)
    shapes = [list(pair[half].shape) if half in pair else [] for half in "AB"]
    if list(map(len, shapes)) != [2, 2] or not shapes[0][0] == shapes[1][1] == rank:
        raise BadAdapterError(f"has no pair of matrices of rank {rank} for {quote(module, limit=200)}")
    return Term(pair["A"], pair["B"], alpha / (rank**0.5 if config.use_rslora else rank))

"""What an operator may choose about the engine, and what the engine then is. Imports no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..checkpoints.adapters import AdapterBank
    from ..checkpoints.images import ImageEncoder


@dataclass(frozen=True)
class EngineOptions:
    """None leaves the choice to the engine."""

    device: str = "auto"
    dtype: str = "auto"
    kv_slots: int | None = None
    memory_fraction: float | None = None  # the pool's share of the memory that is free after loading
    max_context: int | None = None
    max_running: int | None = None
    step_tokens: int | None = None
    prefix_cache: bool = True
    random_weights: bool = False
    tensor_parallel: int = 1
    quantize: str | None = None  # "fp8" or "int8"
    kv_dtype: str = "auto"  # or "fp8"
    speculate: str | None = None  # "ngram" or "mtp"
    draft_tokens: int = 4
    images: bool = True
    max_loras: int = 0
    max_lora_rank: int = 64


@dataclass(frozen=True)
class EngineInfo:
    architecture: str
    device: str
    dtype: str
    vocab_size: int
    context_length: int
    max_prompt_tokens: int  # below context_length only where an encoder must read the prompt in one step
    encoder_decoder: bool  # its answer does not continue the prompt, and its prompt cannot be scored
    kv_slots: int
    max_running: int
    step_tokens: int
    hidden_size: int = 0
    token_types: int = 1
    adapters: "AdapterBank | None" = None
    images: "ImageEncoder | None" = None
    task: str = "generate"  # or "embed" or "rerank"

"""Rotary position embeddings (RoPE). transformers gives the frequencies, and they end in tables of angles."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import StartupError
from .weights import Weights

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Rotary:
    size: int  # how much of each head turns
    theta: float
    trained_length: int  # max_position_embeddings
    kind: str = "default"
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)  # as in rope_parameters

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], head_size: int, trained_length: int) -> "Rotary":
        """Reads `rope_parameters`, into which transformers gathers the older spellings."""
        kind = parameters.get("rope_type", "default")
        if kind not in _KINDS:
            raise StartupError(f"The rotary type {kind!r} is not supported. Supported: {', '.join(_KINDS)}.")
        settings = {name: value for name, value in parameters.items() if value is not None}
        # A proportional one pairs columns over the whole head, and gives the rest a frequency of 0.
        size = int(head_size * (1 if kind == "proportional" else settings.get("partial_rotary_factor", 1)))
        rotary = cls(size, settings["rope_theta"], trained_length, kind, settings)
        rotary.frequencies(rotary.context_length)  # a missing setting fails now, before any download
        return rotary

    @property
    def original_length(self) -> int:
        return int(self.settings.get("original_max_position_embeddings", self.trained_length))

    @property
    def factor(self) -> float:
        return float(self.settings.get("factor", self.trained_length / self.original_length))

    @property
    def context_length(self) -> int:
        """These two kinds are switched on without raising max_position_embeddings."""
        if self.kind in ("dynamic", "yarn"):
            return max(self.trained_length, int(self.original_length * self.factor))
        return self.trained_length

    @property
    def short_length(self) -> int:
        """Up to this length, requests have frequencies of their own. 0 if length makes no difference."""
        return {"dynamic": self.trained_length, "longrope": self.original_length}.get(self.kind, 0)

    def frequencies(self, length: int) -> tuple[Tensor, float]:
        """For a request of this length: [size / 2], and a factor on the cosines and sines."""
        parameters = {**self.settings, "rope_type": self.kind, "rope_theta": self.theta}
        if self.kind != "proportional":
            parameters["partial_rotary_factor"] = 1.0
        if self.kind == "default":
            parameters |= {"rope_type": "linear", "factor": 1.0}
        elif self.kind == "yarn":
            parameters["factor"] = self.factor
        config = PreTrainedConfig()
        vars(config).update(
            rope_parameters=parameters,
            max_position_embeddings=self.trained_length,
            head_dim=self.size,
            hidden_size=self.size,
            num_attention_heads=1,
        )
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config, seq_len=length)
        # The model's makers multiply by this, and transformers does not read it.
        return frequencies, magnitude * self.settings.get("attn_factor", 1.0)


class RopeTables:
    """A model's tables, each [rows, size] float32: cosines, then sines.

    Cached keys cannot be turned again, so where the frequencies follow the length there are just two sets:
    one for short requests, and after its rows one for all the others.
    """

    def __init__(self, weights: Weights, context_length: int) -> None:
        self.context_length = context_length
        self.short_length = 0
        self._weights = weights
        self._tables: dict[Rotary, Tensor] = {}

    def of(self, rotary: Rotary) -> Tensor:
        if rotary not in self._tables:
            short = rotary.short_length if rotary.short_length < self.context_length else 0
            if self._tables and short != self.short_length:
                raise StartupError(
                    f"The rotary type {rotary.kind!r} is supported only if all layers have it."
                )
            self.short_length = short
            lengths = [short, self.context_length] if short else [self.context_length]
            self._tables[rotary] = self._weights.computed(
                lambda: torch.cat([self._rows(rotary, length) for length in lengths])
            )
        return self._tables[rotary]

    def _rows(self, rotary: Rotary, length: int) -> Tensor:
        (frequencies, magnitude), device = rotary.frequencies(length), self._weights.device
        angles = torch.outer(torch.arange(length, dtype=torch.float32, device=device), frequencies.to(device))
        return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(magnitude)

"""Rotary positions and the ways to stretch them. Everything ends in one table of cosines and sines."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import StartupError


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
        if kind not in _SCALINGS:
            raise StartupError(
                f"The rotary type {kind!r} is not supported. Supported: {', '.join(_SCALINGS)}."
            )
        settings = {name: value for name, value in parameters.items() if value is not None}
        size = int(head_size * settings.get("partial_rotary_factor", 1.0))
        rotary = cls(size, settings["rope_theta"], trained_length, kind, settings)
        _SCALINGS[kind](rotary, rotary.context_length)  # a missing setting fails now, before any download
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

    def table(self, length: int, device: torch.device) -> Tensor:
        """[length, size] float32: cosines, then sines."""
        frequencies, magnitude = _SCALINGS[self.kind](self, length)
        angles = torch.outer(torch.arange(length, dtype=torch.float32, device=device), frequencies.to(device))
        return torch.cat((angles.cos(), angles.sin()), dim=1).mul_(magnitude)


def _frequencies(size: int, theta: float) -> Tensor:
    return torch.pow(theta, torch.arange(0, size, 2, dtype=torch.float32) / size).reciprocal()


def _slowed(frequencies: Tensor, factor: float, share: Tensor) -> Tensor:
    """Divides each frequency by `factor` where its share is 1, keeps it where 0, and blends between."""
    return torch.lerp(frequencies, frequencies / factor, share.clamp(0, 1))


def _default(rotary: Rotary, length: int) -> tuple[Tensor, float]:
    return _frequencies(rotary.size, rotary.theta), 1.0


def _linear(rotary: Rotary, length: int) -> tuple[Tensor, float]:
    return _frequencies(rotary.size, rotary.theta) / rotary.factor, 1.0


def _dynamic(rotary: Rotary, length: int) -> tuple[Tensor, float]:
    # Cached keys cannot be turned again as a sequence grows, so the longest sequence decides for all.
    stretch = 1 + rotary.factor * max(length / rotary.trained_length - 1, 0)
    return _frequencies(rotary.size, rotary.theta * stretch ** (rotary.size / (rotary.size - 2))), 1.0


def _llama3(rotary: Rotary, length: int) -> tuple[Tensor, float]:
    frequencies = _frequencies(rotary.size, rotary.theta)
    turns = frequencies * rotary.original_length / math.tau
    few, many = rotary.settings["low_freq_factor"], rotary.settings["high_freq_factor"]
    return _slowed(frequencies, rotary.factor, (many - turns) / (many - few)), 1.0


def _yarn(rotary: Rotary, length: int) -> tuple[Tensor, float]:
    settings = rotary.settings

    def pair_that_makes(turns: float) -> float:
        return rotary.size / 2 * math.log(rotary.original_length / (turns * math.tau), rotary.theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(rotary.factor, 1))

    first, last = (
        pair_that_makes(settings.get("beta_fast", 32)),
        pair_that_makes(settings.get("beta_slow", 1)),
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary.size - 1)
    share = (torch.arange(rotary.size // 2) - first) / (last - first or 0.001)
    above, below = settings.get("mscale"), settings.get("mscale_all_dim")
    magnitude = settings.get("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    return _slowed(_frequencies(rotary.size, rotary.theta), rotary.factor, share), magnitude


def _longrope(rotary: Rotary, length: int) -> tuple[Tensor, float]:
    # As with dynamic scaling, the longest sequence decides for all.
    divisors = rotary.settings["long_factor" if length > rotary.original_length else "short_factor"]
    gain = math.sqrt(1 + math.log(max(rotary.factor, 1), rotary.original_length))
    frequencies = _frequencies(rotary.size, rotary.theta) / torch.tensor(divisors)
    return frequencies, rotary.settings.get("attention_factor", gain)


# Each gives the frequencies, [size / 2], and a factor on the cosines and sines.
_SCALINGS: dict[str, Callable[[Rotary, int], tuple[Tensor, float]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}

"""What every format has: schemes, which its config states, and a way to read a module's codes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Protocol

import torch
from torch import Tensor

from ...kernels.grouped import BITS, Coding

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# What may come before a family's name for a module. Configs use the whole name.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "transformer.", "")


class Unsupported(Exception):
    """Names a format, or a variant of one."""


@dataclass(frozen=True)
class Scheme:
    """How a module is quantized."""

    coding: Coding
    group: int = 0  # columns that share a scale; 0 is a whole row
    zeros: bool = False
    scale_dtype: torch.dtype | None = None  # as the kernels have it; None is the model's
    block_rows: int = 1  # rows that share a scale
    global_scale: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.group, int) and self.group >= 0 and self.block_rows >= 1):
            raise ValueError(f"groups of {self.block_rows} by {self.group}")

    @property
    def bits(self) -> int:
        return BITS[self.coding]

    def groups(self, columns: int) -> int:
        return -(-columns // (self.group or columns))

    def __str__(self) -> str:
        return f"{self.coding} with a group size of {self.group or 'a whole row'}"


@dataclass(frozen=True)
class Codes:
    """A module's matrix, unpacked. A value is (what its code stands for - zero) * scale * global scale."""

    coding: Coding
    codes: Tensor  # [N, K] uint8
    group: int  # as in a scheme
    scales: Tensor  # [N, groups]
    zeros: Tensor | None = None  # [N, groups] uint8
    global_scale: Tensor | None = None  # one float32
    group_index: Tensor | None = None  # [K], on the CPU: each column's group, if they are not neighbours


class Module(Protocol):
    """One module's tensors in a checkpoint, by the last part of their names."""

    columns: int  # K, from config.json

    def dtype(self, leaf: str) -> torch.dtype | None:
        """None if there is no such tensor."""

    def read(self, leaf: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int | None]) -> Tensor:
        """On the device. Refuses one that is missing, or has none of these shapes. None is any size."""

    def group_index(self, leaf: str, scheme: Scheme) -> Tensor | None:
        """As `Codes` has it."""


@dataclass(frozen=True)
class Format:
    # The scheme that the config gives a module, by its whole name. None leaves it in 16 bits.
    scheme_by_name: Callable[[str], Scheme | None]
    schemes: Sequence[Scheme]  # all that it may give
    # None if the module is stored in 16 bits, which its tensors decide and the config does not.
    read: Callable[[Module, Scheme], Codes | None]

    def expected_scheme(self, module: str) -> Scheme | None:
        """By a family's name for a module, for when there is no checkpoint to look at."""
        found = [self.scheme_by_name(prefix + module) for prefix in _PREFIXES]
        # A spelling that no list of the config has gets what all other modules get.
        usual = self.scheme_by_name("")
        return next((scheme for scheme in found if scheme != usual), usual)


def is_listed(name: str, entries: Iterable[str] | None) -> bool:
    """For lists of modules to leave alone, whose entries are parts of names, and may have wildcards."""
    dotted = f".{name}."
    return any(
        fnmatchcase(dotted, f"*.{entry}.*") if "*" in entry else f".{entry}." in dotted
        for entry in entries or ()
    )


def integer_coding(method: str, bits: int) -> Coding:
    if bits not in (4, 8):
        raise Unsupported(f"{method} in {bits} bits")
    return "int4" if bits == 4 else "int8"


def split_words(words: Tensor, bits: int) -> Tensor:
    """The codes that are packed along the last axis, from each word's low end, one to a byte."""
    octets = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)

"""Where a family's checkpoints keep each part of the model, and in what order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..kernels.interface import Heads


@dataclass(frozen=True)
class Stored:
    """A part is these modules' tensors, one under the other. `{}` in a name stands for the layer."""

    modules: tuple[str, ...]
    transposed: bool = False  # matrices are stored [in, out]
    # Applied to the joined weight, and to the joined bias. For a layer's matrix, it may only reorder rows.
    convert: Callable[[Tensor], Tensor] | None = None
    offset: float = 0.0  # added to a norm's weight, which then stays in float32
    otherwise: tuple[str, ...] = ()  # the full names of tensors that are held in place of the modules

    @classmethod
    def bare(cls, name: str) -> "Stored":
        """A tensor whose name does not end in `.weight` or `.bias`."""
        return cls((), otherwise=(name,))

    def then(self, *modules: str) -> "Stored":
        """With more rows under these."""
        otherwise = self.otherwise and (*self.otherwise, *(f"{module}.weight" for module in modules))
        return replace(self, modules=(*self.modules, *modules), otherwise=otherwise)


@dataclass(frozen=True)
class TensorNames:
    parts: Mapping[str, str | Stored]  # a string is one module, used as it is
    prefix: str  # a pattern for what may precede the names: a base model is saved without it
    unused: str = ""  # a pattern for the names of tensors that have no effect on text
    predictor: str = ""  # what precedes the names of a multi-token prediction layer's parts
    renamed: Mapping[str, str] = field(default_factory=dict)  # old endings of names, and today's

    def stored(self, part: str) -> Stored:
        found = self.parts[part]
        return Stored((found,)) if isinstance(found, str) else found

    def under(self, prefix: str) -> "TensorNames":
        def moved(stored: Stored) -> Stored:
            modules, otherwise = (
                tuple(prefix + name for name in names) for names in (stored.modules, stored.otherwise)
            )
            return replace(stored, modules=modules, otherwise=otherwise)

        return replace(self, parts={part: moved(self.stored(part)) for part in self.parts})


def ungroup_heads(heads: int) -> Callable[[Tensor], Tensor]:
    """For QKV rows stored head by head (q0 k0 v0 q1 k1 v1 ...), not all queries first."""
    return lambda rows: rows.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)


def separate_pairs(heads: Heads, rotary_size: int) -> Callable[[Tensor], Tensor]:
    """For QKV rows whose rotary pairs are neighbours, (2i, 2i + 1), not a half apart.

    Queries and keys are reordered alike, which leaves their products as they were.
    """

    def convert(rows: Tensor) -> Tensor:
        turned = rows.unflatten(0, (-1, heads.size))[: heads.query + heads.kv, :rotary_size]
        turned.copy_(torch.cat((turned[:, 0::2], turned[:, 1::2]), dim=1))
        return rows

    return convert

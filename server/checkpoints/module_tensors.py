"""Finds a quantized module's tensors for its format, and refuses by name those that do not fit."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from ..errors import StartupError
from .formats.format import Codes, Format, Scheme

# A module has one of these in place of its weight, or beside it.
PACKED_LEAVES = ("qweight", "weight_packed", "blocks")


def beside(weight: str, leaf: str) -> str:
    """A tensor's name, from its module's weight's: `up_proj.weight`, or for stacked experts, `up_proj`."""
    if leaf.startswith("weight"):
        return weight + leaf.removeprefix("weight")
    return weight.removesuffix("weight") + leaf if weight.endswith(".weight") else f"{weight}_{leaf}"


class ModuleTensors:
    def __init__(
        self,
        weight: str,
        columns: int,
        names: Mapping[str, str],  # from the family's names to the checkpoint's
        read: Callable[[str], Tensor],
        device: torch.device,
    ) -> None:
        self.columns = columns
        self._weight, self._names, self._read, self._device = weight, names, read, device
        self._premises: list[str] = []

    def unpack(self, format: Format) -> Codes | None:
        """None if it is in 16 bits. Tools rename modules, so the config's other schemes are tried as well."""
        # A config may list thousands of modules, and a model may have a hundred thousand.
        own = (
            format.expected_scheme(self._weight.removesuffix(".weight")) if len(format.schemes) > 1 else None
        )
        others = [s for s in format.schemes if own is None or (s.coding, s.group) != (own.coding, own.group)]
        errors = []
        for scheme in filter(None, (own, *others)):
            try:
                if codes := self._unpack(format, scheme):
                    return codes
            except StartupError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    def _unpack(self, format: Format, scheme: Scheme) -> Codes | None:
        self._premises = [f"{self.columns} inputs", str(scheme)]
        return format.read(self, scheme)

    def dtype(self, leaf: str) -> torch.dtype | None:
        name = beside(self._weight, leaf)
        return self._read(name).dtype if name in self._names else None

    def read(self, leaf: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int | None]) -> Tensor:
        name = beside(self._weight, leaf)
        tensor = self._read(name)
        label = f"{self._names[name]} {list(tensor.shape)}"
        if tensor.dtype not in dtypes:
            raise StartupError(f"{label} is {tensor.dtype}, where its format has {dtypes[0]}. {_REMEDY}")
        if not any(_fits(tensor.shape, shape) for shape in shapes):
            sizes = ", ".join("any" if size is None else str(size) for size in shapes[0])
            raise StartupError(
                f"The checkpoint has {label} where [{sizes}] would fit "
                f"{' and '.join(self._premises)}. {_REMEDY}"
            )
        self._premises.append(label)
        return tensor.to(self._device)

    def group_index(self, leaf: str, scheme: Scheme) -> Tensor | None:
        if self.dtype(leaf) is None:
            return None
        index = self.read(leaf, [torch.int32, torch.int64], (self.columns,)).cpu().long()
        if (index == -1).all() or torch.equal(
            index, torch.arange(self.columns) // (scheme.group or self.columns)
        ):
            return None  # -1 is compressed-tensors' "not set"
        if index.min() < 0 or index.max() >= scheme.groups(self.columns):
            name = self._names[beside(self._weight, leaf)]
            raise StartupError(f"{name} names groups that {scheme} does not have. {_REMEDY}")
        return index


_REMEDY = "Check that the files are complete, and that their config.json belongs to them."


def _fits(found: torch.Size, shape: Sequence[int | None]) -> bool:
    return len(found) == len(shape) and all(
        size in (None, n) and n for n, size in zip(found, shape, strict=True)
    )

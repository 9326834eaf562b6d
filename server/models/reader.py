"""Turns a checkpoint's tensors into the model's parts, and proves that the two match one for one."""

import math
import re
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import StartupError
from .layout import Layout, Stored
from .shards import Shards
from .weights import Shape

# Older versions of transformers saved rotary frequencies and causal masks beside the weights.
_BUFFERS = r"\.inv_freq$|\.(attn|attention)\.(masked_)?bias$"
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class Reader:
    def __init__(
        self, shards: Shards, layout: Layout, device: torch.device, advance: Callable[[int], object]
    ) -> None:
        self.device = device
        self._shards = shards
        self._advance = advance  # is told the bytes loaded
        # From the layout's names to the checkpoint's own.
        self._names = {re.sub(f"^(?:{layout.prefix})", "", name): name for name in shards.paths}
        harmless = re.compile("|".join(filter(None, (_BUFFERS, layout.unused))))
        self._unread = {name for name in shards.paths if not harmless.search(name)}

    def holds(self, stored: Stored) -> bool:
        return f"{stored.modules[0]}.weight" in self._names or stored.otherwise in self._names

    def tensor(self, stored: Stored, layer: int, kind: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        names = [f"{module.format(layer)}.{kind}" for module in stored.modules]
        if names[0] not in self._names and stored.otherwise.format(layer) in self._names:
            names = [stored.otherwise.format(layer)]
        joined = torch.empty(shape, dtype=dtype, device=self.device)
        # The pieces fill the rows in turn, so that no second copy of the whole is made.
        rows = joined.flatten(0, -2) if len(shape) > 2 else joined
        found, filled = [], 0
        for name in names:
            piece = self._read(name)
            found.append(f"{self._names[name]} {list(piece.shape)}")
            if piece.ndim == 3:
                piece = piece.flatten(0, 1)
            elif stored.transposed:
                piece = piece.t()
            target = rows[filled : filled + math.prod(piece.shape[:1])]
            if piece.shape != target.shape:
                raise _wrong_shape(found, shape)
            target.copy_(piece)
            filled += len(piece)
        if filled != len(rows):
            raise _wrong_shape(found, shape)
        if stored.offset:
            joined += stored.offset
        self._advance(joined.nbytes)
        return stored.convert(joined).contiguous() if stored.convert else joined

    def check_all_read(self) -> None:
        if self._unread:
            names = sorted(self._unread)
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise StartupError(
                f"The checkpoint holds {', '.join(names[:3])}{more}, for which the model in its config.json "
                "has no use. Check that the two belong together, and that this model generates text."
            )

    def _read(self, name: str) -> Tensor:
        if name not in self._names:
            raise StartupError(
                f"The checkpoint has no tensor {name}, which the model in its config.json needs. "
                "Check that the two belong together, and that this model generates text."
            )
        self._unread.discard(self._names[name])
        tensor = self._shards.read(self._names[name])
        if tensor.dtype not in _DTYPES:
            raise StartupError(
                f"{self._names[name]} is {tensor.dtype}: quantized weights are not supported. "
                "Use the model's float32, bfloat16 or float16 checkpoint."
            )
        return tensor.detach()


def _wrong_shape(found: list[str], shape: Shape) -> StartupError:
    return StartupError(
        f"The checkpoint has {' + '.join(found[-3:])} where its config.json calls for {list(shape)} in all. "
        "Check that the two belong together."
    )

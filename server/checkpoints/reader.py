"""Turns a checkpoint's tensors into the model's parts, and proves that the two match one for one."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import StartupError
from ..kernels.quantized import FP8
from ..models.tensor_names import Stored, TensorNames
from . import fp8
from .fp8 import Fp8Format, Scales
from .sources import Cut, Shape, Wanted
from .tensor_files import TensorFiles

# Older versions of transformers saved rotary frequencies and causal masks beside the weights.
_BUFFERS = r"\.inv_freq$|\.(attn|attention)\.(masked_)?bias$"
# Training leaves these: PPO's value head, and heads for multiple choice and for Medusa's drafts.
_OTHER_HEADS = r"^(v_head|value_head|multiple_choice_head|medusa_head)\."
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class _Piece(NamedTuple):
    """Some of a part's rows. Its values may map a file, of which only what is copied is read."""

    label: str
    values: Tensor
    scales: Scales | None = None

    def copy(self, rows: Tensor | slice, columns: slice, device: torch.device) -> Tensor:
        values = self.values[..., columns][rows].to(device)
        if self.scales is None:
            return values
        return values.float() * self.scales.by_row[rows].to(device)[:, self.scales.blocks[columns]]


class Reader:
    def __init__(
        self, shards: TensorFiles, tensor_names: TensorNames, format: Fp8Format | None, device: torch.device
    ) -> None:
        self.device = device
        self.values_read = 0
        self._shards = shards
        self._fp8 = format
        # From the family's names to the checkpoint's own.
        self._names = {re.sub(f"^(?:{tensor_names.prefix})", "", name): name for name in shards.paths}
        harmless = re.compile(
            "|".join(
                filter(None, (_BUFFERS, _OTHER_HEADS, tensor_names.unused, fp8.UNUSED if format else ""))
            )
        )
        self._unread = {name for name in shards.paths if not harmless.search(name)}

    def holds(self, stored: Stored) -> bool:
        return f"{stored.modules[0]}.weight" in self._names or any(map(self._names.get, stored.otherwise))

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        self.values_read += math.prod(wanted.shape)
        pieces = (self._piece(name, wanted.stored) for name in self._names_of(wanted))
        return self._join(pieces, wanted.stored, wanted.shape, wanted.cut, dtype)

    def fp8_scales(self, wanted: Wanted) -> Tensor | None:
        if self._fp8 is None:
            return None
        pieces = []
        for name in self._names_of(wanted):
            label, _, scales = self._piece(name, wanted.stored)
            if scales is None or scales.by_row.shape[1] > 1:
                return None
            pieces.append(_Piece(label, scales.by_row))
        cut = wanted.cut and Cut((*wanted.cut.whole[:-1], 1), wanted.cut.rows)
        joined = self._join(pieces, wanted.stored, (*wanted.shape[:-1], 1), cut, torch.float32)[..., 0]
        return joined.masked_fill_(joined == 0, 1)  # a row of zeros

    def check_all_read(self) -> None:
        if self._unread:
            names = sorted(self._unread)
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise StartupError(
                f"The checkpoint holds {', '.join(names[:3])}{more}, for which the model in its config.json "
                "has no use. Check that the two belong together, and that this model generates text."
            )

    def _names_of(self, wanted: Wanted) -> list[str]:
        names = [f"{module.format(wanted.layer)}.{wanted.kind}" for module in wanted.stored.modules]
        otherwise = [name.format(wanted.layer) for name in wanted.stored.otherwise]
        spellings = list(filter(None, (names, otherwise)))
        return next((spelling for spelling in spellings if spelling[0] in self._names), spellings[0])

    def _join(
        self, pieces: Iterable[_Piece], stored: Stored, shape: Shape, cut: Cut | None, dtype: torch.dtype
    ) -> Tensor:
        """The pieces fill the rows in turn, so that no second copy of the whole is made."""
        joined = torch.empty(shape, dtype=dtype, device=self.device)
        rows = joined.flatten(0, -2) if len(shape) > 2 else joined
        cut = cut or Cut(shape)
        height, row_shape = (
            (math.prod(cut.whole[:-1]), cut.whole[-1:]) if len(shape) > 1 else (cut.whole[0], ())
        )
        if cut.rows is not None:
            as_stored = stored.convert(torch.arange(height))[cut.rows] if stored.convert else cut.rows
            sources, places = as_stored.sort()
        found, start = [], 0
        for piece in pieces:
            found.append(piece.label)
            end = start + math.prod(piece.values.shape[:1])
            if end > height or piece.values.shape != (end - start, *row_shape):
                raise _wrong_shape(found, cut.whole)
            if cut.rows is None:
                rows[start:end] = piece.copy(slice(None), cut.columns, self.device)
            else:
                own = slice(*torch.searchsorted(sources, torch.tensor([start, end])).tolist())
                rows[places[own]] = piece.copy(sources[own] - start, cut.columns, self.device).to(dtype)
            start = end
        if start != height:
            raise _wrong_shape(found, cut.whole)
        if stored.offset:
            joined += stored.offset
        return stored.convert(joined).contiguous() if stored.convert and cut.rows is None else joined

    def _piece(self, name: str, stored: Stored) -> _Piece:
        values = self._read(name)
        label = f"{self._names[name]} {list(values.shape)}"
        scale_names = [name + suffix for suffix in fp8.SCALE_SUFFIXES if name + suffix in self._names]
        if values.dtype == FP8 and self._fp8 and scale_names and not stored.transposed:
            return _Piece(label, values, self._fp8.spread(name, self._read(scale_names[0]), values.shape))
        if values.dtype not in _DTYPES:
            raise StartupError(
                f"{self._names[name]} is {values.dtype}, and not in a supported FP8 format. "
                "Use the model's float32, bfloat16 or float16 checkpoint."
            )
        if values.ndim == 3:
            return _Piece(label, values.flatten(0, 1))
        return _Piece(label, values.t() if stored.transposed else values)

    def _read(self, name: str) -> Tensor:
        if name not in self._names:
            raise StartupError(
                f"The checkpoint has no tensor {name}, which the model in its config.json needs. "
                "Check that the two belong together, and that this model generates text."
            )
        self._unread.discard(self._names[name])
        return self._shards.read(self._names[name]).detach()


def _wrong_shape(found: list[str], shape: Shape) -> StartupError:
    return StartupError(
        f"The checkpoint has {' + '.join(found[-3:])} where its config.json calls for {list(shape)} in all. "
        "Check that the two belong together."
    )

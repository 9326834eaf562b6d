"""Turns a checkpoint's tensors into the model's parts, and proves that the two match one for one."""

import math
import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import StartupError
from ..kernels.quantized import Matrix
from ..models.tensor_names import Stored, TensorNames
from . import packing
from .formats.format import Codes, Format
from .module_tensors import PACKED_LEAVES, ModuleTensors, beside
from .quantization import narrowed
from .sources import Cut, Shape, Wanted
from .tensor_files import TensorFiles

# Older versions of transformers saved rotary frequencies and causal masks beside the weights.
_BUFFERS = r"\.inv_freq$|\.(attn|attention)\.(masked_)?bias$"
# Training leaves these: PPO's value head, and heads for multiple choice and for Medusa's drafts.
_OTHER_HEADS = r"^(v_head|value_head|multiple_choice_head|medusa_head)\."
# Calibration for activations. Ours are scaled as they come, if at all.
_CALIBRATION = r"\.(input|input_global|output|activation|q|k|v|kv|prob)_(scale(_ub)?|zero_point)$"
# Where makers put the scale of a layer's keys or values, within its attention.
_CACHE_SCALES = ("{}_scale", "{0}_proj.{0}_scale", "attn.{}_scale", "kv_scale", "{}_proj.output_scale")
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class _Piece(NamedTuple):
    """Some of a part's rows. Wide values may map a file, of which only what is copied is read."""

    label: str
    values: Tensor | Codes

    @property
    def shape(self) -> torch.Size:
        return (self.values.codes if isinstance(self.values, Codes) else self.values).shape

    def copy(self, rows: Tensor | slice, columns: slice, device: torch.device) -> packing.Part:
        if isinstance(self.values, Codes):
            return packing.packed(self.values, rows, columns)
        return self.values[..., columns][rows].to(device)


class Reader:
    def __init__(
        self, shards: TensorFiles, tensor_names: TensorNames, format: Format | None, device: torch.device
    ) -> None:
        self.device = device
        self.values_read = 0
        self._shards = shards
        self._heights: dict[str, int] = {}  # of what has been read
        self._format = format
        # From the family's names to the checkpoint's own.
        self._names = {re.sub(f"^(?:{tensor_names.prefix})", "", name): name for name in shards.paths}
        for old, new in tensor_names.renamed.items():
            self._names = {re.sub(f"{re.escape(old)}$", new, key): name for key, name in self._names.items()}
        harmless = re.compile(
            "|".join(
                filter(None, (_BUFFERS, _OTHER_HEADS, tensor_names.unused, _CALIBRATION if format else ""))
            )
        )
        self._unread = {name for name in shards.paths if not harmless.search(name)}

    def holds(self, stored: Stored) -> bool:
        return any(map(self._has, (f"{stored.modules[0]}.weight", *stored.otherwise)))

    def tensor(self, wanted: Wanted, dtype: torch.dtype) -> Tensor:
        """The pieces fill the rows in turn, so that no second copy of the whole is made."""
        stored, cut = wanted.stored, wanted.cut or Cut(wanted.shape)
        joined = torch.empty(wanted.shape, dtype=dtype, device=self.device)
        rows = joined.flatten(0, -2) if joined.ndim > 2 else joined
        if cut.rows is not None:
            sources, places = stored_rows(wanted).sort()
        for piece, start, end in self._pieces(wanted):
            if cut.rows is None:
                rows[start:end] = _wide(piece.copy(slice(None), cut.columns, self.device))
            else:
                own = slice(*torch.searchsorted(sources, torch.tensor([start, end])).tolist())
                rows[places[own]] = _wide(piece.copy(sources[own] - start, cut.columns, self.device)).to(
                    dtype
                )
        if stored.offset:
            joined += stored.offset
        return stored.convert(joined).contiguous() if stored.convert and cut.rows is None else joined

    def matrix(self, wanted: Wanted, dtype: torch.dtype, narrow: torch.dtype | None) -> Matrix:
        if self._format is None:
            return narrowed(self.tensor(wanted, dtype), narrow)
        as_stored, height = stored_rows(wanted).numpy(), wanted.shape[-2]
        columns = wanted.cut.columns if wanted.cut else slice(None)
        by_source = as_stored.argsort()
        sources = as_stored[by_source]
        runs: dict[int, packing.Part] = {}  # neighbouring rows of one module and one expert, by the first
        for piece, start, end in self._pieces(wanted):
            places = np.sort(by_source[slice(*sources.searchsorted([start, end]))])
            breaks = np.flatnonzero((np.diff(places) > 1) | (places[1:] % height == 0)) + 1
            for run in filter(len, np.split(places, breaks)):
                part = piece.copy(torch.from_numpy(as_stored[run] - start), columns, self.device)
                runs[int(run[0])] = part.to(dtype).contiguous() if isinstance(part, Tensor) else part
        joined = [
            packing.join_rows([runs.pop(first) for first in firsts])
            for _, firsts in groupby(sorted(runs), lambda first: first // height)
        ]
        return narrowed(packing.stack(joined, dtype) if len(wanted.shape) > 2 else joined[0], narrow)

    def heights(self, wanted: Wanted) -> list[int] | None:
        return [self._heights[name] for name in self._names_of(wanted)]

    def cache_scales(self, stored: Stored, layer: int) -> Tensor | None:
        attention, scales = stored.modules[0].format(layer).rpartition(".")[0], []
        for kind in "kv":
            names = (f"{attention}.{place.format(kind)}" for place in _CACHE_SCALES)
            name = next(filter(self._names.get, names), None)
            scales.append(1.0 if name is None else self._read(name).max().item())  # of its heads', if several
            if not 0 < scales[-1] < math.inf:
                raise StartupError(f"{name} is {scales[-1]}, which is no scale. Download the model again.")
        return None if scales == [1, 1] else torch.tensor(scales, device=self.device)

    def check_all_read(self) -> None:
        if self._format:  # AutoGPTQ gives every module a bias, and others save zeros that they do not use.
            spare = [name for name in sorted(self._unread) if name.endswith((".bias", "_zero_point"))]
            self._unread -= {name for name in spare if not self._shards.read(name).float().any()}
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
        return next((spelling for spelling in spellings if self._has(spelling[0])), spellings[0])

    def _has(self, weight: str) -> bool:
        return any(beside(weight, leaf) in self._names for leaf in ("weight", *PACKED_LEAVES))

    def _pieces(self, wanted: Wanted) -> Iterator[tuple[_Piece, int, int]]:
        """Each with its first row and its end, among the rows of the whole part as it is stored."""
        self.values_read += math.prod(wanted.shape)
        whole = wanted.cut.whole if wanted.cut else wanted.shape
        row_shape = whole[-1:] if len(whole) > 1 else ()
        found, start = [], 0
        for name in self._names_of(wanted):
            piece = self._piece(name, wanted.stored, row_shape)
            found.append(piece.label)
            end = start + math.prod(piece.shape[:1])
            if end > _height(whole) or piece.shape != (end - start, *row_shape):
                raise _wrong_shape(found, whole)
            self._heights[name] = end - start
            yield piece, start, end
            start = end
        if start != _height(whole):
            raise _wrong_shape(found, whole)

    def _piece(self, name: str, stored: Stored, row_shape: Shape) -> _Piece:
        # No format says which way round a quantized `weight` is, where the wide one would be transposed.
        if self._format and row_shape and not (stored.transposed and name in self._names):
            module = ModuleTensors(name, row_shape[0], self._names, self._read, self.device)
            if codes := module.unpack(self._format):
                return _Piece(f"{name.removesuffix('.weight')} {list(codes.codes.shape)}", codes)
        values = self._read(name)
        label = f"{self._names[name]} {list(values.shape)}"
        if values.dtype not in _DTYPES:
            raise StartupError(
                f"{self._names[name]} is {values.dtype}, which no quantization_config in its config.json "
                "accounts for. Use the model's float32, bfloat16 or float16 checkpoint."
            )
        if values.ndim == 3:
            return _Piece(label, (values.mT if stored.transposed else values).flatten(0, 1))
        if values.ndim == 2 and not (row_shape or stored.modules):  # stacked experts' biases
            return _Piece(label, values.flatten())
        return _Piece(label, values.t() if stored.transposed else values)

    def _read(self, name: str) -> Tensor:
        if name not in self._names:
            raise StartupError(
                f"The checkpoint has no tensor {name}, which the model in its config.json needs. "
                "Check that the two belong together, and that this model generates text."
            )
        self._unread.discard(self._names[name])
        return self._shards.read(self._names[name]).detach()


def _height(shape: Shape) -> int:
    return math.prod(shape[:-1]) if len(shape) > 1 else shape[0]


def stored_rows(wanted: Wanted) -> Tensor:
    """Where each wanted row is, among those of the part's modules."""
    cut, convert = wanted.cut or Cut(wanted.shape), wanted.stored.convert
    rows = torch.arange(_height(cut.whole))
    rows = convert(rows) if convert else rows
    return rows if cut.rows is None else rows[cut.rows]


def _wide(part: packing.Part) -> Tensor:
    return part if isinstance(part, Tensor) else part.widened()


def _wrong_shape(found: list[str], shape: Shape) -> StartupError:
    return StartupError(
        f"The checkpoint has {' + '.join(found[-3:])} where its config.json calls for {list(shape)} in all. "
        "Check that the two belong together."
    )

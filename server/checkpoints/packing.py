"""Packs a format's codes into the kernels' layout, and joins the modules that a model multiplies as one."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.grouped import BITS, LEAST_GROUP, PADDING, WHOLE_ROW, Grouped, middle, pack
from ..kernels.quantized import Joined, Matrix
from .formats.format import Codes

Part = Tensor | Grouped


class _Columns(NamedTuple):
    """How some of a module's columns are stored."""

    group: int
    sources: Tensor  # [groups]: the module's group that each is a piece of
    order: Tensor | None = None  # [stored columns], with -1 for padding


def packed(module: Codes, rows: Tensor | slice, columns: slice) -> Grouped:
    """These rows and columns of a module. If a cut or act-order parts a group, each piece has its scale."""
    device, (start, stop, _) = module.codes.device, columns.indices(module.codes.shape[1])
    if module.group_index is None:
        layout = _plain_columns(module.group or WHOLE_ROW, start, stop)
    else:
        layout = _arrange(module.group_index[columns])
    sources = layout.sources.to(device)
    codes, order = module.codes[rows, columns], None
    scales = (module.scales.bfloat16() if module.scales.itemsize == 1 else module.scales)[rows][:, sources]
    zeros = None if module.zeros is None else module.zeros[rows][:, sources]
    if layout.order is not None:
        order = layout.order.to(device)
        nothing = middle(module.coding) if zeros is None else zeros.repeat_interleave(layout.group, 1)
        codes, order = torch.where(order < 0, nothing, codes[:, order]), order.clamp(min=0).int()
    matrix = Grouped(
        module.coding,
        pack(codes, BITS[module.coding]),
        stop - start,
        layout.group,
        scales.T.contiguous(),
        None if zeros is None else zeros.T.contiguous().bfloat16(),
        None if module.global_scale is None else module.global_scale.expand(len(codes)).contiguous(),
        order,
    )
    if not module.group and matrix.scales is not None:  # one scale for a row can wait for the product
        factor = 1 if matrix.row_scales is None else matrix.row_scales
        return replace(matrix, scales=None, row_scales=matrix.scales[0].float() * factor)
    return matrix


@lru_cache(64)
def _plain_columns(group: int, start: int, stop: int) -> _Columns:
    return _arrange(torch.arange(start, stop) // group)


def _arrange(groups: Tensor) -> _Columns:
    """From each column's group in the module."""
    sources, counts = groups.unique(return_counts=True)
    if len(sources) == 1:
        return _Columns(WHOLE_ROW, sources)
    in_order = bool((groups.diff() >= 0).all())
    # The largest power of two that divides every group but the last, which padding completes.
    group = int((counts[:-1] & -counts[:-1]).min())
    if in_order and group >= LEAST_GROUP:
        starts = torch.arange(0, len(groups) + -len(groups) % PADDING, group)
        return _Columns(group, groups[starts.clamp(max=len(groups) - 1)])
    group = max(group, LEAST_GROUP)
    pieces = -(-counts // group)
    pieces[-1] += -int(pieces.sum()) % max(1, PADDING // group)
    padding = pieces * group - counts
    places = torch.arange(len(groups)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
    order = torch.full((int(pieces.sum()) * group,), -1)
    order[places] = groups.argsort(stable=True)
    return _Columns(group, sources.repeat_interleave(pieces), order)


def join_rows(parts: Sequence[Part]) -> Part | Joined:
    """One matrix under the other. Neighbours that are stored alike become one."""
    runs = [_concatenated(list(run)) for _, run in groupby(parts, _row_kind)]
    return runs[0] if len(runs) == 1 else Joined(tuple(runs))


def stack(experts: Sequence[Part | Joined], dtype: torch.dtype) -> Matrix:
    """An expert's gate and up rows share one product. Unless stored alike, that expert is widened."""
    whole = [expert.widened().to(dtype) if isinstance(expert, Joined) else expert for expert in experts]
    runs = [_stacked(list(run)) for _, run in groupby(whole, _kind)]
    return runs[0] if len(runs) == 1 else Joined(tuple(runs))


def _kind(part: Part) -> Hashable:
    if isinstance(part, Tensor):
        return None
    return part.coding, part.group, tuple((name, tensor.dtype) for name, tensor in part.tensors.items())


def _row_kind(part: Part) -> Hashable:
    order = part.order if isinstance(part, Grouped) else None
    return _kind(part), None if order is None else order.cpu().numpy().tobytes()


def _concatenated(parts: list[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    if isinstance(first := parts[0], Tensor):
        return torch.cat([part for part in parts if isinstance(part, Tensor)])
    return first.with_tensors(
        lambda name, like: like if name == "order" else
        torch.cat(_all(parts, name), 0 if name == "codes" else -1)
    )  # fmt: skip


def _stacked(parts: list[Part]) -> Part:
    if isinstance(first := parts[0], Tensor):
        return torch.stack([part for part in parts if isinstance(part, Tensor)])

    def stacked(name: str, _: Tensor) -> Tensor:
        """Cuts through act-order leave experts with different padding. A scale of 0 completes the shorter."""
        tensors = _all(parts, name)
        if len({tensor.shape for tensor in tensors}) > 1:
            axis = -2 if name in ("scales", "zeros") else -1
            most = max(tensor.shape[axis] for tensor in tensors)
            tensors = [F.pad(t, (0, 0) * (-1 - axis) + (0, most - t.shape[axis])) for t in tensors]
        return torch.stack(tensors)

    return first.with_tensors(stacked)


def _all(parts: list[Part], name: str) -> list[Tensor]:
    return [getattr(part, name) for part in parts]

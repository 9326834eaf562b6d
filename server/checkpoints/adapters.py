"""Fits LoRA adapters to a model's matrices, and copies them into its adapter slots.

One matrix may join several of a checkpoint's modules, as for queries, keys and values. Their terms then lie
side by side, and each is zero outside its own rows. A packed adapter is the rank for each matrix, then each
one's down and up, whole. Every tensor-parallel rank cuts its own share out of those.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ..errors import BadAdapterError, quote
from ..kernels.interface import RANK_STEP, Ints, Lora
from ..models.lora import Selection
from ..models.memory import Adapter
from .files import Files
from .peft import Term, open_terms
from .reader import stored_rows
from .sources import Cut, Wanted


@dataclass(frozen=True)
class _Target:
    modules: list[tuple[str, slice]]  # each with its rows
    shape: tuple[int, ...]  # of the whole
    rows: Tensor  # those of this rank, in its order
    columns: slice
    lora: Lora


class AdapterBank:
    def __init__(self, slots: int, max_rank: int, prefix: str) -> None:
        """`prefix` is a pattern for what may precede the modules' names."""
        self.slots = slots
        self.selection = Selection()
        self._max_rank = max_rank
        self._prefix = re.compile(f"^(?:{prefix})")
        self._targets: list[_Target] = []

    def add(self, wanted: Wanted, heights: list[int], dtype: torch.dtype, device: torch.device) -> Lora:
        """Makes room for a matrix whose modules have so many rows."""
        cut, (height, depth) = wanted.cut or Cut(wanted.shape), wanted.shape
        most = _padded(len(heights) * self._max_rank)
        down, up = (
            torch.empty(self.slots, most, size, dtype=dtype, device=device) for size in (depth, height)
        )
        ranks = down.new_zeros(self.slots, dtype=torch.int32)
        lora = Lora(down, up, ranks, ranks.new_zeros(self.slots, most // RANK_STEP, 2))
        places = zip(wanted.stored.modules, accumulate(heights), heights, strict=True)
        modules = [(name.format(wanted.layer), slice(end - rows, end)) for name, end, rows in places]
        self._targets.append(_Target(modules, cut.whole, stored_rows(wanted).to(device), cut.columns, lora))
        return lora

    def read(self, files: Files) -> Adapter:
        """It is slow, and any thread may call it."""
        with open_terms(files) as found:
            terms = {self._prefix.sub("", module): term for module, term in found.items()}
            if others := terms.keys() - {name for target in self._targets for name, _ in target.modules}:
                problem = "which is not one of this model's attention or dense feed-forward matrices"
                raise BadAdapterError(f"changes {quote(min(others), limit=200)}, {problem}")
            parts = [[(name, rows) for name, rows in t.modules if name in terms] for t in self._targets]
            for target, own in zip(self._targets, parts, strict=True):
                for name, rows in own:
                    self._check(name, terms[name], (rows.stop - rows.start, target.shape[1]))
            ranks = [_padded(sum(len(terms[name].down) for name, _ in own)) for own in parts]
            values = sum(rank * sum(target.shape) for rank, target in zip(ranks, self._targets, strict=True))
            words = torch.zeros(len(ranks) + values * self._dtype.itemsize // 4, dtype=torch.int32)
            words[: len(ranks)] = torch.tensor(ranks)
            for (_, down, up), own in zip(self._unpack(words), parts, strict=True):
                first = 0
                for name, rows in own:
                    term = terms[name]
                    down[first : first + len(term.down)] = term.down
                    up[first : first + len(term.down), rows] = term.up.T.float() * term.scale
                    first += len(term.down)
                if not (down.isfinite().all() and up.isfinite().all()):
                    raise BadAdapterError(f"has values for {own[0][0]} that are not finite in {self._dtype}")
        return Adapter(hashlib.sha256(words.numpy().data).digest(), words.numpy())

    def install(self, slot: int, words: Ints) -> None:
        for target, down, up in self._unpack(torch.from_numpy(words)):
            lora, rank = target.lora, len(down)
            lora.ranks[slot].fill_(rank)
            if rank:
                lora.down[slot, :rank] = down.to(lora.down.device, non_blocking=True)[:, target.columns]
                torch.index_select(
                    up.to(lora.up.device, non_blocking=True), 1, target.rows, out=lora.up[slot, :rank]
                )
                lora.spans[slot, : rank // RANK_STEP] = nonzero_spans(lora.up[slot, :rank])

    @property
    def _dtype(self) -> torch.dtype:
        return self._targets[0].lora.down.dtype

    def _check(self, name: str, term: Term, shape: tuple[int, int]) -> None:
        if (found := (len(term.up), term.down.shape[1])) != shape:
            raise BadAdapterError(f"is for another model: its {name} is {list(found)}, and not {list(shape)}")
        if len(term.down) > self._max_rank:
            raise BadAdapterError(
                f"has rank {len(term.down)}, and the server's --max-lora-rank is {self._max_rank}"
            )

    def _unpack(self, words: Tensor) -> Iterator[tuple[_Target, Tensor, Tensor]]:
        """Views of each matrix's down and up."""
        ranks, rest = words[: len(self._targets)].tolist(), words[len(self._targets) :].view(self._dtype)
        for target, rank in zip(self._targets, ranks, strict=True):
            height, depth = target.shape
            down, up, rest = rest.tensor_split([rank * depth, rank * (depth + height)])
            yield target, down.view(rank, depth), up.view(rank, height)


def nonzero_spans(up: Tensor) -> Tensor:
    """As `Lora.spans`, for one adapter."""
    used = up.unflatten(0, (-1, RANK_STEP)).any(1).byte()
    return torch.stack((used.argmax(1), up.shape[1] - used.flip(1).argmax(1)), dim=1)


def _padded(rank: int) -> int:
    return rank + -rank % RANK_STEP

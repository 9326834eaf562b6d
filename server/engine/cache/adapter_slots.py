"""Which LoRA adapters are on the device. One stays after its last request, until its slot is needed."""

from collections import OrderedDict
from dataclasses import dataclass, field

from .allocation import Allocation


@dataclass(eq=False)
class _Slot:
    index: int
    holders: dict[Allocation, None] = field(default_factory=dict)


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self._count = count
        self._by_digest: OrderedDict[bytes, _Slot] = OrderedDict()  # the oldest use first
        # Within one plan: the slot that takes no more requests, so that it empties for one that waits.
        self._draining: _Slot | None = None

    def begin_step(self) -> None:
        self._draining = None

    def has_room(self, request: Allocation) -> bool:
        """If not, it says which running request it awaits."""
        if request.adapter is None:
            return True
        own = self._by_digest.get(request.adapter.digest)
        if own is None and len(self._by_digest) == self._count:
            own = min(self._by_digest.values(), key=lambda slot: len(slot.holders))
            self._draining = own if own.holders else self._draining
        if own is None or own is not self._draining or not own.holders:
            return True
        request.awaits = next(reversed(own.holders))
        return False

    def hold(self, request: Allocation) -> None:
        if request.adapter is None:
            return
        digest, slots = request.adapter.digest, self._by_digest
        request.loads_adapter = digest not in slots
        if request.loads_adapter:
            idle = (key for key, slot in slots.items() if not slot.holders)
            slots[digest] = _Slot(len(slots)) if len(slots) < self._count else slots.pop(next(idle))
        slots.move_to_end(digest)
        slots[digest].holders[request] = None
        request.adapter_slot = slots[digest].index

    def release(self, request: Allocation) -> None:
        if request.adapter is not None:
            del self._by_digest[request.adapter.digest].holders[request]

    def clear(self) -> None:
        self._by_digest.clear()

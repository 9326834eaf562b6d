"""The slots that nobody owns."""

from array import array


class SlotPool:
    """A stack, so that the slots freed last are used again first and untouched memory stays untouched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = array("i", range(size - 1, -1, -1))

    def __len__(self) -> int:
        return len(self._free)

    def take(self, count: int) -> "array[int]":
        rest = len(self._free) - count
        assert rest >= 0, "the scheduler planned more slots than the pool has"
        slots = self._free[rest:]
        del self._free[rest:]
        slots.reverse()
        return slots

    def give(self, slots: "array[int]") -> None:
        self._free.extend(slots[::-1])

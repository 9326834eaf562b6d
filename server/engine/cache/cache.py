"""Owns every kind of memory that requests hold, and the prefix cache. The scheduler asks it what fits.

Always: unowned + tree-owned + private slots = the KV pool, and the running requests' known tokens fit it.
"""

from __future__ import annotations

from array import array
from collections.abc import Collection
from typing import TypeVar

from ...models.memory import Memory
from .adapter_slots import AdapterSlots
from .allocation import Allocation
from .pictures import PictureChunks
from .pools import Counts, PoolSizes, RollingPool, SlotPool, StatePool, WindowPool, peak
from .prefix_tree import Namespace, PrefixTree
from .snapshots import Snapshots

A = TypeVar("A", bound=Allocation)


class Cache:
    def __init__(
        self,
        memory: Memory,
        sizes: PoolSizes,
        step_tokens: int,
        prefix_cache: bool = True,
        adapter_slots: int = 0,
    ) -> None:
        self.memory = memory
        self.total_slots = sizes.slots
        self._reuses = prefix_cache and memory.start_token is None and not memory.bidirectional
        self._pool = SlotPool(sizes.slots)
        self._windows = WindowPool(sizes.window_slots, memory.window, step_tokens) if memory.window else None
        states = StatePool(sizes.states) if memory.has_states else None
        self._rolling: list[RollingPool] = [pool for pool in (self._windows, states) if pool is not None]
        self._snapshots = Snapshots(self._rolling, step_tokens)
        self._adapters = AdapterSlots(adapter_slots)
        self._pictures = PictureChunks(step_tokens, memory.whole_pictures)
        self._tree = PrefixTree(unpin=self._snapshots.drop)

    @property
    def free_slots(self) -> int:
        return len(self._pool) + self._tree.unlocked_slots

    @property
    def cached_slots(self) -> int:
        return self._tree.unlocked_slots

    @property
    def shared_slots(self) -> int:
        return self._tree.shared_slots

    def shared_tokens(self, request: Allocation) -> int:
        """Those whose KV slots another running request holds too."""
        return request.node.shared_depth()

    # What fits.

    def begin_step(self, running: Collection[A]) -> list[A]:
        """Takes back what no later step reads. Returns the requests that have outgrown their RoPE table."""
        for pool in self._rolling:
            pool.trim(running, pool.keep)
        self._snapshots.begin_step()
        self._adapters.begin_step()
        self._pictures.begin_step()
        short = self.memory.short_length
        return [r for r in running if r.known > short and not r.rope_offset] if short else []

    def can_continue(self, decodes: list[A], prefills: list[A]) -> bool:
        owed = len(decodes) + sum(request.known - len(request.slots) for request in prefills)
        chunk = max(map(self._pictures.least_chunk, prefills), default=0)
        return owed <= self.free_slots and all(
            pool.owed(decodes + prefills, chunk) <= pool.room for pool in self._rolling
        )

    def can_finish(
        self, lengths: Counts, shared: Counts, remaining: Counts, shared_slots: int, headroom: float
    ) -> bool:
        """Whether requests fit as they grow. Shared slots count once, and as if they were never freed."""
        return shared_slots + peak(lengths - shared, remaining) + headroom <= self.total_slots and all(
            pool.peak(lengths, remaining, headroom) <= pool.size for pool in self._rolling
        )

    def least_chunk(self, request: Allocation) -> int:
        """The fewest tokens with which it is sure to make headway."""
        if self.memory.bidirectional:
            return request.known
        return max(request.encoded + 1, self._pictures.least_chunk(request))

    # A request's life: match, start, reserve for each step, release.

    def match(self, request: Allocation, end: int) -> bool:
        """Holds what is cached of tokens[:end]. If False, it must let go, and wait for a step."""
        short = self.memory.short_length
        request.rope_offset = short if request.known > short else 0
        request.node = self._tree.root
        if request.trusts_cache:
            request.node = self._tree.descend(request.node, _namespace(request), request.tokens, end)
        request.computed = request.matched = request.node.depth
        request.awaits, least = None, self.least_chunk(request)
        return self._adapters.has_room(request) and (
            not self._rolling
            or (
                self._snapshots.resume(request)
                and all(pool.affordable(request, least)[0] == least for pool in self._rolling)
            )
        )

    def unmatch(self, request: Allocation) -> None:
        self._tree.release(request.node)
        for pool in self._rolling:
            pool.trim([request], keep=0)
        self._snapshots.abandon(request)
        request.slots, request.stops = array("i"), []

    def start(self, request: Allocation) -> None:
        request.slots = request.node.path_slots()
        self._adapters.hold(request)
        if self._rolling and self._reuses:
            self._snapshots.choose_stops(request)
            if request.stops and request.stops[0] <= request.matched:
                self._snapshots.expect(self._tree.cut(request.node, request.stops[0]), request)

    def reserve_decodes(self, requests: list[A]) -> None:
        """One token each. No snapshot is left at the end of a prompt, so their states are their own."""
        for request, slot in zip(requests, self._take(len(requests)), strict=True):
            request.slots.append(slot)
            request.computed += 1
        if self._windows is not None:
            for request, slot in zip(requests, self._take_from(self._windows, len(requests)), strict=True):
                request.window.append(slot)

    def cancel_decode(self, request: Allocation) -> None:
        """Takes back its part of `reserve_decodes`, as it has left the step."""
        self._pool.give(array("i", [request.slots.pop()]))
        request.computed -= 1
        if self._windows is not None:
            self._windows.take_back(request, 1)

    def reserve_draft(self, request: Allocation, tokens: int) -> int:
        """For up to so many tokens after its decode. Each takes a slot of every kind, a state too."""
        tokens = min(tokens, self.free_slots, *(pool.room for pool in self._rolling))
        if self.memory.short_length and not request.rope_offset:
            tokens = min(tokens, self.memory.short_length - request.computed)
        if tokens:
            request.slots.extend(self._take(tokens))
            request.computed += tokens
            for pool in self._rolling:
                pool.held_by(request).extend(self._take_from(pool, tokens))
        return tokens

    def drop_draft(self, request: Allocation, rejected: int) -> None:
        request.computed -= rejected
        self._pool.give(request.slots[request.computed :])
        del request.slots[request.computed :]
        for pool in self._rolling:
            pool.take_back(request, rejected)

    def reserve(self, request: Allocation, tokens: int) -> int:
        """For up to so many of its known tokens. Returns how many: a snapshot or a full pool ends a chunk."""
        start = request.computed
        tokens = min(tokens, (request.stops[0] if request.stops else request.known) - start)
        for pool in self._rolling:
            tokens, _ = pool.affordable(request, tokens)
        if tokens := self._pictures.take(request, tokens):
            for pool in self._rolling:
                pool.held_by(request).extend(self._take_from(pool, pool.affordable(request, tokens)[1]))
            request.computed += tokens
            request.slots.extend(self._take(max(0, request.computed - len(request.slots))))
            self._publish(request, start)
        return tokens

    def release(self, request: Allocation, resumable: bool) -> None:
        """Frees every kind of memory. What it computed stays cached, with a snapshot if it is `resumable`."""
        if self._reuses and not request.spoiled:
            namespace, tokens, slots = _namespace(request), request.tokens, request.slots
            published, end = request.node.depth, min(len(slots), len(tokens))
            node = self._tree.descend(request.node, namespace, tokens, end)
            self._pool.give(slots[published : node.depth])  # copies of what the tree has
            request.node = self._tree.extend(node, namespace, tokens, slots, end)
            # Its state may be a token ahead of those that have been read back, and then has no node.
            gain = request.computed - request.snapshot_depth if request.computed == request.node.depth else 0
            if resumable and self._rolling and gain >= self._snapshots.least_gain:
                self._snapshots.leave(request.node, request)
        self._pool.give(request.slots[request.node.depth :])
        self._adapters.release(request)
        self.unmatch(request)
        if request.spoiled and (path := list(request.node.path())):
            self._pool.give(self._tree.prune(path[-1]))

    def distrust(self, request: Allocation) -> bool:
        """Forgets all that a request read or wrote, as its logits were NaN.

        Attention spreads a NaN to the earlier tokens of its chunk, so any of them may be spoiled. Returns
        whether some were another request's work, in which case this one may be sound.
        """
        request.spoiled = True
        self._tree.hide(_namespace(request), request.tokens[0])
        return request.matched > 0

    def clear(self) -> None:
        """Forgets every cached prefix and adapter. Nothing may be running."""
        self._adapters.clear()
        self._pool.give(self._tree.evict(self._tree.unlocked_slots))

    def _publish(self, request: Allocation, start: int) -> None:
        """Before the step has run, so that the rest of a burst shares it."""
        end = request.computed
        # A request that has once computed a cached token into a slot of its own stays private from there on.
        if self._reuses and request.node.depth >= start:
            request.node = self._tree.extend(
                request.node, _namespace(request), request.tokens, request.slots, end
            )
        if request.stops and request.stops[0] == end:
            request.snapshot_depth = request.stops.pop(0)
            if request.node.depth >= end:
                node = self._tree.cut(request.node, end)
                if not node.pinned:
                    self._snapshots.expect(node, request)
                    self._snapshots.leave(node, request)

    def _take(self, count: int) -> array[int]:
        if count > len(self._pool):
            self._pool.give(self._tree.evict(count - len(self._pool)))
        return self._pool.take(count)

    def _take_from(self, pool: RollingPool, count: int) -> array[int]:
        self._snapshots.make_room(pool, count)
        return pool.take(count)


def _namespace(request: Allocation) -> Namespace:
    """With the tokens, this is all that decides the cached values, and who may see them."""
    return request.salt, request.rope_offset, request.adapter and request.adapter.digest

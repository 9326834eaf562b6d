"""Snapshots: the window and the state that a request had at a node of the prefix tree.

A cached prefix can be used only up to its deepest snapshot, as the layers with those kinds of memory keep
nothing else of it.
"""

from __future__ import annotations

from array import array
from collections import OrderedDict

from .allocation import Allocation
from .pictures import after_picture
from .pools import RollingPool
from .prefix_tree import Node

_LEAST_GAIN = 32  # tokens
# Chat templates drop old reasoning, so the next turn parts from a prompt a few tokens before its end.
_BEFORE_PROMPT_END = 8


class Snapshots:
    def __init__(self, pools: list[RollingPool], step_tokens: int) -> None:
        # A snapshot costs its request one more step, and much memory, so it must save more tokens than a
        # step could compute for free. That grows with the device, as the largest step does.
        self.least_gain = max(_LEAST_GAIN, step_tokens // 32)
        self._pools = pools
        self._held: OrderedDict[Node, list[array[int]]] = OrderedDict()  # by pool; the oldest use first
        # Those that a running request is on its way to, or leaves in the step that is being planned.
        self._coming: dict[Node, Allocation] = {}

    def begin_step(self) -> None:
        self._coming = {node: maker for node, maker in self._coming.items() if maker.computed < node.depth}

    def resume(self, request: Allocation) -> bool:
        """Starts it from the deepest snapshot of its match. False if a much better one is on its way."""
        path = list(request.node.path())
        best = next((node for node in path if node in self._held and node not in self._coming), None)
        depth = best.depth if best else 0
        better = (node for node in path if node in self._coming and node.depth - depth >= self.least_gain)
        request.awaits = next((self._coming[node] for node in better), None)
        if request.awaits is not None:
            return False
        if best:
            self._held.move_to_end(best)
            for pool, slots in zip(self._pools, self._held[best], strict=True):
                pool.resume(request, slots)
        request.computed = request.snapshot_depth = depth
        return True

    def choose_stops(self, request: Allocation) -> None:
        """Where its prompt branches from the tree, and just before that prompt ends."""
        end, last = request.prompt_length - _BEFORE_PROMPT_END, request.snapshot_depth
        for depth in (after_picture(request, at) for at in (min(request.matched, end), end)):
            if depth - last >= self.least_gain:
                request.stops.append(last := depth)

    def expect(self, node: Node, maker: Allocation) -> None:
        self._coming[node] = maker

    def abandon(self, maker: Allocation) -> None:
        if self._coming:
            self._coming = {node: other for node, other in self._coming.items() if other is not maker}

    def leave(self, node: Node, request: Allocation) -> None:
        if node not in self._held:
            node.pinned = True
            self._held[node] = [pool.last(request) for pool in self._pools]
            for pool, slots in zip(self._pools, self._held[node], strict=True):
                pool.share(slots)

    def make_room(self, pool: RollingPool, count: int) -> None:
        while len(pool.free) < count:
            self.drop(next(iter(self._held)))

    def drop(self, node: Node) -> None:
        node.pinned = False
        for pool, slots in zip(self._pools, self._held.pop(node), strict=True):
            pool.unshare(slots)

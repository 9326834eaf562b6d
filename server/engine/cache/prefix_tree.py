"""The prefix cache: a radix tree over tokens, which owns the slots that hold them."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

Namespace = Hashable  # prefixes are shared only within one
Key = tuple[Namespace, int]  # and a node's first token


@dataclass(eq=False, slots=True)
class Node:
    parent: Node | None
    namespace: Namespace
    tokens: array[int]
    slots: array[int]
    depth: int  # tokens from the root to this node's end
    locks: int  # live requests that hold this node or one below it
    children: dict[Key, Node] = field(default_factory=dict)
    pinned: bool = False  # a snapshot belongs to its end, which must stay where it is

    @property
    def key(self) -> Key:
        return self.namespace, self.tokens[0]

    def path(self) -> Iterator[Node]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def path_slots(self) -> array[int]:
        slots = array("i")
        for node in reversed(list(self.path())):
            slots.extend(node.slots)
        return slots

    def shared_depth(self) -> int:
        """How many of the path's tokens more than one request holds."""
        node = self
        while node.locks < 2 and node.parent is not None:
            node = node.parent
        return node.depth


class PrefixTree:
    """A request holds one node, which locks the path to it. `descend` and `extend` move that hold down."""

    def __init__(self, unpin: Callable[[Node], None]) -> None:
        """`unpin` is called before a pinned node loses its end."""
        self._unpin = unpin
        self.root = Node(None, "", array("i"), array("i"), depth=0, locks=0)
        self.unlocked_slots = 0
        self.shared_slots = 0  # those locked more than once
        # Oldest first. A parent is unlocked after its children, so the first entry is always a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

    def descend(self, node: Node, namespace: Namespace, tokens: array[int], end: int) -> Node:
        """Follows tokens[:end] from a held node for as long as they are cached."""
        while node.depth < end and (child := node.children.get((namespace, tokens[node.depth]))):
            common = _common_length(child.tokens, tokens[node.depth : min(end, child.depth)])
            node = child if common == len(child.tokens) else self._split(node, child, common)
            if node.locks == 0:
                del self._unlocked[node]
                self.unlocked_slots -= len(node.slots)
            elif node.locks == 1:
                self.shared_slots += len(node.slots)
            node.locks += 1
        return node

    def extend(
        self, node: Node, namespace: Namespace, tokens: array[int], slots: array[int], end: int
    ) -> Node:
        """Takes over slots[node.depth : end], unless it has the first of those tokens already."""
        start = node.depth
        if start >= end or (namespace, tokens[start]) in node.children:
            return node
        if node.locks != 1 or node.children or node.pinned:  # else the caller's own leaf can simply grow
            child = Node(node, namespace, array("i"), array("i"), depth=start, locks=1)
            node.children[namespace, tokens[start]] = child
            node = child
        node.tokens.extend(tokens[start:end])
        node.slots.extend(slots[start:end])
        node.depth = end
        return node

    def cut(self, held: Node, depth: int) -> Node:
        """The node that ends at this depth of a held path."""
        node = next(node for node in held.path() if node.depth - len(node.tokens) < depth)
        assert node.parent is not None
        return node if node.depth == depth else self._split(node.parent, node, depth - node.parent.depth)

    def hide(self, namespace: Namespace, token: int) -> None:
        """No prompt will match what begins with this token. Its holders keep it meanwhile."""
        if node := self.root.children.pop((namespace, token), None):
            node.namespace = object()
            self.root.children[node.key] = node

    def prune(self, top: Node) -> array[int]:
        """Gives up the slots of every unlocked node at or below this one."""
        nodes, freed = [top], array("i")
        for node in nodes:
            nodes += node.children.values()
        for node in reversed(nodes):
            if node.locks == 0:
                freed += self._shorten(node, keep=0)
        return freed

    def release(self, held: Node) -> None:
        for node in held.path():
            node.locks -= 1
            if node.locks == 0:
                self._unlocked[node] = None
                self.unlocked_slots += len(node.slots)
            elif node.locks == 1:
                self.shared_slots -= len(node.slots)

    def evict(self, count: int) -> array[int]:
        """Gives up `count` unlocked slots, from the ends of the oldest leaves."""
        evicted = array("i")
        while len(evicted) < count:
            leaf = next(iter(self._unlocked))
            evicted += self._shorten(leaf, keep=max(0, len(leaf.slots) - (count - len(evicted))))
        return evicted

    def _shorten(self, leaf: Node, keep: int) -> array[int]:
        if leaf.pinned:
            self._unpin(leaf)
        if keep == 0:
            assert leaf.parent is not None
            del leaf.parent.children[leaf.key], self._unlocked[leaf]
        freed = leaf.slots[keep:]
        leaf.depth -= len(freed)
        self.unlocked_slots -= len(freed)
        del leaf.tokens[keep:], leaf.slots[keep:]
        return freed

    def _split(self, parent: Node, node: Node, at: int) -> Node:
        """Returns a new node for the first `at` tokens. The old one keeps its end, as its holders expect."""
        upper = Node(parent, node.namespace, node.tokens[:at], node.slots[:at], parent.depth + at, node.locks)
        del node.tokens[:at], node.slots[:at]
        node.parent = parent.children[upper.key] = upper
        upper.children[node.key] = node
        if upper.locks == 0:
            self._unlocked[upper] = None
        return upper


def _common_length(a: array[int], b: array[int]) -> int:
    """Of `a` and `b`, which is no longer than it."""
    if a[: len(b)] == b:
        return len(b)
    return bisect_left(range(len(b)), True, key=lambda last: a[: last + 1] != b[: last + 1])

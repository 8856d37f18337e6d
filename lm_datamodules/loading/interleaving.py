"""Which source each position of a mixture takes from, computed directly and exactly.

Sources are the leaves of a Huffman tree of their weights. Each node splits the positions that reach
it between its two children, never more than half a row from their shares. An error shrinks on its
way down by the share that is passed on, and in a Huffman tree those shares fall at least as fast as
the reciprocals of the Fibonacci numbers, whose sum is 3.36. So every source's count, over every
prefix, is within 1.68 of its share. Checkpoints rely on this order: do not change it.
"""

import heapq
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class _Node(NamedTuple):
    weight: Fraction
    # Of the source or, to break ties, of the first source beneath.
    name: str
    children: tuple["_Node", ...] = ()


class Interleaving:
    def __init__(self, weights: Mapping[str, Fraction]) -> None:
        nodes = sorted(_Node(weight, name) for name, weight in weights.items() if weight)
        while len(nodes) > 1:
            left, right = heapq.heappop(nodes), heapq.heappop(nodes)
            parent = _Node(left.weight + right.weight, min(left.name, right.name), (left, right))
            heapq.heappush(nodes, parent)
        self._root = nodes[0]

    def counts(self, length: int) -> dict[str, int]:
        """How many of the first `length` positions each source takes."""
        counts, pending = {}, [(self._root, length)]
        while pending:
            node, count = pending.pop()
            if node.children:
                left = _to_the_left(node, count)
                pending += zip(node.children, (left, count - left), strict=True)
            else:
                counts[node.name] = count
        return counts

    def assign(
        self, positions: NDArray[np.int64]
    ) -> Iterator[tuple[str, NDArray[np.int64], NDArray[np.int64]]]:
        """For each source: which of `positions` it takes, and how many it took before each."""
        pending = [(self._root, np.arange(len(positions)), positions)]
        while pending:
            node, which, before = pending.pop()
            if not node.children:
                yield node.name, which, before
                continue
            # Python's integers where the products could outgrow 64 bits.
            fits = (int(before.max(initial=0)) + 2) * _left_share(node).denominator < 2**63
            exact = before if fits else before.astype(object)
            left = _to_the_left(node, exact).astype(np.int64)
            goes_left = _to_the_left(node, exact + 1).astype(np.int64) > left
            pending.append((node.children[0], which[goes_left], left[goes_left]))
            pending.append((node.children[1], which[~goes_left], (before - left)[~goes_left]))

    def position_of(self, source: str, turn: int) -> int | None:
        """Where the source is taken for the `turn`-th time, if it has a share."""
        return _place_of(self._root, source, turn)


def _place_of(node: _Node, source: str, turn: int) -> int | None:
    """Among the positions that reach `node`."""
    if not node.children:
        return turn if node.name == source else None
    left, right = node.children
    top, bottom = _left_share(node).as_integer_ratio()
    if (place := _place_of(left, source, turn)) is not None:
        return ((place + 1) * bottom - bottom // 2 - 1) // top
    if (place := _place_of(right, source, turn)) is not None:
        return (place * bottom + bottom // 2) // (bottom - top)
    return None


def _left_share(node: _Node) -> Fraction:
    return node.children[0].weight / node.weight


def _to_the_left(node: _Node, count: Any) -> Any:
    """The left child's share of `count`, to the nearest whole number."""
    share = _left_share(node)
    return (count * share.numerator + share.denominator // 2) // share.denominator

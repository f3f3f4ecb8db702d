"""Which weights a gradient passes on its way to another weight.

A gradient can vanish only along such a route. Two networks that just share a loss are not in a row.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gradsan._torch import nodes
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode

_LONGEST_PREPARATION = 4
"""A weight may be cast, transposed or reshaped before the op that uses it."""


class Route(NamedTuple):
    """Two sets of leaves. Both are empty if no graph has shown the leaves."""

    leaves: int
    passed: int
    """The leaves that their gradients pass."""


class Routes:
    """A set of leaves is an integer with one bit for each, since every node needs such a set."""

    def __init__(self) -> None:
        self._bits: dict[int, int] = {}
        self._passed: defaultdict[int, int] = defaultdict(int)
        """By the id of a leaf, those that its gradient has come by."""

    def add(self, graph: Iterable[LiveNode]) -> None:
        passed: defaultdict[LiveNode, int] = defaultdict(int)
        inner = [node for node in graph if type(node) is not ACCUMULATE_GRAD]
        for node in sorted(inner, key=nodes.sequence, reverse=True):
            inputs = [other for other, _ in node.next_functions if other is not None]
            so_far = passed.pop(node, 0)
            for other in inputs:
                so_far |= self._bit_behind(other)
            for other in inputs:
                if type(other) is ACCUMULATE_GRAD:
                    self._passed[id(other.variable)] |= so_far
                else:
                    passed[other] |= so_far

    def _bit_behind(self, node: LiveNode) -> int:
        for _ in range(_LONGEST_PREPARATION):
            if type(node) is ACCUMULATE_GRAD:
                return self._bits.setdefault(id(node.variable), 1 << len(self._bits))
            if len(node.next_functions) != 1 or node.next_functions[0][0] is None:
                break
            node = node.next_functions[0][0]
        return 0

    def of(self, leaves: Iterable[int]) -> Route:
        bits = 0
        passed = 0
        for leaf in leaves:
            bits |= self._bits.get(leaf, 0)
            passed |= self._passed.get(leaf, 0)
        return Route(bits, passed)

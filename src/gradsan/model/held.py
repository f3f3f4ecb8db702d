"""Graphs that something keeps alive."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from gradsan.model.graph import Graph, Node
from gradsan.model.holder import Holder
from gradsan.model.site import Site

MANY_TENSORS = 8
"""A variable that holds so many is a collection, and each of them counts as a round."""


@dataclass
class HeldGraphs:
    """The graphs that one variable holds. The graph's roots are the nodes of its tensors."""

    graph: Graph
    holders: list[Holder]
    rounds: int
    bytes_per_round: int = 0
    """Of the tensors that the graphs keep alive."""
    unused: bool = False
    """No backward call has gone through them."""
    has_hook: bool = False
    on_context: list[str] = field(default_factory=list)
    """The attributes under which a custom Function's ctx holds its own outputs."""
    function: Site | None = None
    """That Function's forward."""
    own_bytes_per_round: int = 0
    """Of the held tensors themselves, which stay if they are detached."""
    all_bytes_per_round: int = 0

    @property
    def newest(self) -> Node:
        return max(self.graph.root_nodes, key=lambda node: node.sequence)

    @cached_property
    def inner_nodes(self) -> list[Node]:
        return [node for node in self.graph.nodes if not node.leaf]

    @property
    def is_collection(self) -> bool:
        return len(self.graph.roots) > self.rounds // 2

    @property
    def is_in_loss(self) -> bool:
        return any(link.ran_in for link in self.links)

    @cached_property
    def links(self) -> list[Node]:
        """The nodes that the variable has held in turn, if each is computed from the one before."""
        newest = self.newest
        return [
            node
            for node in self.graph.below([newest])
            if node.stack == newest.stack and node.name == newest.name
        ]


@dataclass
class Fate:
    """What has become of some graphs since they were first followed."""

    used: bool = False
    alive: Callable[[], object] = bool
    """Gives something true for as long as they are."""


class HoldingVariable(Protocol):
    """A variable that holds tensors with graphs. It is valid only during the hook that got it."""

    name: str
    holders: list[Holder]
    is_local_to_a_module: bool
    """It is a local variable of a module's forward pass that is under way."""

    @property
    def size(self) -> int:
        """Of the largest container on the way to the tensors."""

    def steps(self) -> int:
        """How many steps made the nodes that it holds."""

    def is_on_context(self) -> bool:
        """Whether a custom Function keeps its own output on its ctx."""

    def rounds(self) -> int:
        """How often the line that made its newest node has added to its graphs."""

    def graphs(self, rounds: int, *, unused: bool | None = None) -> HeldGraphs:
        """A snapshot. Whether the graphs are unused is worked out if it is not given."""

    def follow(self) -> Fate:
        """It is kept up to date."""

    def find_store(self) -> None:
        """If it is a collection, the next line that adds to it goes into the history's `stores`."""

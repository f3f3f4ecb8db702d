"""A snapshot of an autograd graph."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, lru_cache

from gradsan.model.events import Call, Cut
from gradsan.model.holder import Holder
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import dimensions, size

Shape = tuple[int, ...]
ModulePath = tuple[str, ...]
"""A module's name in its model, split at the dots."""

VIEW_OPS = frozenset({
    "View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Select", "Slice", "Squeeze",
    "Unsqueeze", "Expand", "Alias", "AsStrided", "Unbind", "Split", "SplitWithSizes", "Diagonal",
    "Unfold", "ViewAsReal", "ViewAsComplex", "Conj",
})  # fmt: skip
LINEAR_OPS = frozenset(
    {"Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Stack", "Cat", "ToCopy", "Clone"}
)
_RESHAPES = VIEW_OPS | {"ToCopy"}
SUMS = frozenset({"Add", "Sub", "Rsub", "Stack", "Cat"})


@lru_cache(maxsize=2048)
def op_of(name: str) -> str:
    """`Mul` for `MulBackward0`."""
    return re.sub(r"Backward\d*$", "", name.rpartition("::")[2]) or name


class State(Enum):
    LIVE = "live"
    FREED = "freed"
    MODIFIED = "modified"
    PACKED = "packed"
    """Behind saved-tensor hooks, so it cannot be looked at without running them."""


@dataclass(slots=True)
class Save:
    """A tensor that a node saved for backward."""

    name: str
    state: State
    shape: Shape | None = None
    storage: int | None = None
    bytes: int = 0
    is_parameter: bool = False
    """The storage is that of a leaf which requires grad, so freeing the save gains nothing."""
    requires_grad: bool = False
    dtype: str = ""


@dataclass(slots=True)
class Leaf:
    identity: int
    is_parameter: bool = False
    optimizers: frozenset[int] = frozenset()
    moved: bool = False
    """Its value has changed since a backward pass first reached it."""
    written_after: int = -1
    """The index of the last walked call, if the leaf has been written to since."""


@dataclass(slots=True, eq=False)
class Node:
    index: int
    name: str
    sequence: float
    inputs: tuple[int | None, ...] = ()
    """The nodes that it passes gradients to; None for an operand that needs none."""
    saves: tuple[Save, ...] = ()
    reads_saves: bool | None = True
    """Whether its backward asks for them. None if that cannot be told."""
    opaque: bool = False
    """It may have saves that cannot be listed."""
    shape: Shape | None = None
    leaf: Leaf | None = None
    stack: Stack = ()
    born: int = -1
    """How many backward calls had begun when it was made; -1 if it was made unwatched."""
    step: int | None = None
    ran_in: Call | None = None
    """The last walked call that ran it, or the one that freed it."""
    holders: tuple[Holder, ...] = ()
    earlier_holders: tuple[Holder, ...] = ()
    """Who held its output at the time of `ran_in`."""
    cuts: tuple[Cut, ...] = ()
    """Those that its constant operands come from, if its step was traced."""
    module: ModulePath | None = None
    """The innermost module that made it; None if there was none, or if nobody asked."""

    @property
    def op(self) -> str:
        return op_of(self.name)

    @property
    def site(self) -> Site | None:
        return innermost(self.stack)

    def has(self, state: State) -> bool:
        return bool(self.saves) and any(save.state is state for save in self.saves)


@dataclass(eq=False)
class Graph:
    nodes: list[Node] = field(default_factory=list)
    roots: list[int] = field(default_factory=list)
    whole_pass: list[Node] | None = field(default=None, init=False, repr=False)
    """What plan.order gives without inputs, once it has been asked."""

    def inputs_of(self, node: Node) -> list[Node]:
        return self._inputs[node.index]

    @cached_property
    def _inputs(self) -> list[list[Node]]:
        nodes = self.nodes
        return [[nodes[i] for i in node.inputs if i is not None] for node in nodes]

    def consumers_of(self, node: Node) -> list[Node]:
        return self._consumers[node.index]

    @cached_property
    def _consumers(self) -> list[list[Node]]:
        consumers: list[list[Node]] = [[] for _ in self.nodes]
        for node in self.nodes:
            for i in node.inputs:
                if i is not None:
                    consumers[i].append(node)
        return consumers

    @property
    def root_nodes(self) -> list[Node]:
        return [self.nodes[i] for i in self.roots]

    def below(
        self, starts: Iterable[Node], through: Callable[[Node], bool] | None = None
    ) -> list[Node]:
        """The starts and what they come from, nearest first. It goes on only past `through`."""
        return _reach(starts, self._inputs, through)

    def above(
        self, starts: Iterable[Node], through: Callable[[Node], bool] | None = None
    ) -> list[Node]:
        return _reach(starts, self._consumers, through)

    def leaves(
        self, starts: Iterable[Node], through: Callable[[Node], bool] | None = None
    ) -> list[Leaf]:
        return [node.leaf for node in self.below(starts, through) if node.leaf]

    def route(self, starts: Iterable[Node], goal: Callable[[Node], bool]) -> list[Node] | None:
        """A shortest path down from one of the starts to a goal."""
        came_from: dict[Node, Node | None] = dict.fromkeys(starts)
        queue = list(came_from)
        for node in queue:
            if goal(node):
                path = [node]
                while (previous := came_from[path[-1]]) is not None:
                    path.append(previous)
                return path[::-1]
            for other in self.inputs_of(node):
                if other not in came_from:
                    came_from[other] = node
                    queue.append(other)
        return None


def _reach(
    starts: Iterable[Node], neighbours: list[list[Node]], through: Callable[[Node], bool] | None
) -> list[Node]:
    found = list(dict.fromkeys(starts))
    seen = bytearray(len(neighbours))
    for node in found:
        seen[node.index] = True
    for node in found:
        if through is None or through(node):
            for other in neighbours[node.index]:
                if not seen[other.index]:
                    seen[other.index] = True
                    found.append(other)
    return found


def saved_bytes(nodes: Iterable[Node], *, parameters: bool = False) -> int:
    """The bytes behind the nodes' saves, each storage counted once."""
    sizes = {}
    for node in nodes:
        for save in node.saves:
            if save.is_parameter == parameters:
                sizes[save.storage] = save.bytes
    return sum(sizes.values())


def charges(nodes: Iterable[Node]) -> dict[Node, list[Save]]:
    """Each storage under the first node that saved it, so that sums over nodes give the total."""
    seen: set[int | None] = {None}
    by_node: dict[Node, list[Save]] = {}
    savers = [node for node in nodes if node.saves]
    for node in sorted(savers, key=lambda node: node.sequence):
        for save in node.saves:
            if not save.is_parameter and save.storage not in seen:
                seen.add(save.storage)
                by_node.setdefault(node, []).append(save)
    return by_node


def weights(graph: Graph) -> set[Node]:
    """The parameters, and the views and casts of them."""
    queue = [node for node in graph.nodes if node.leaf and node.leaf.is_parameter]
    for node in queue:
        for consumer in graph.consumers_of(node):
            if consumer.op in _RESHAPES and len(consumer.inputs) == 1:
                queue.append(consumer)
    return set(queue)


def common_module(paths: Collection[ModulePath]) -> ModulePath:
    """The innermost module that is around all of them."""
    common = []
    for first, last in zip(min(paths), max(paths), strict=False):
        if first != last:
            break
        common.append(first)
    return tuple(common)


def describe_save(save: Save) -> str:
    if save.shape is None:
        return f"{save.name} ({save.state.value})"
    remark = "parameter" if save.is_parameter else size(save.bytes)
    if save.state is State.MODIFIED:
        remark += ", overwritten"
    return f"{save.name} {dimensions(save.shape)} ({remark})"

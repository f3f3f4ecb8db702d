"""From live nodes to plain data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.graph import Graph, Leaf, Node, Save, Shape
from gradsan.model.history import History
from gradsan.model.holder import Holder
from gradsan.model.tables import bound_by_line
from gradsan.observe.graph.records import CUTS, FREED_BY, HELD, record_of
from gradsan.observe.heap.holders import Heap

MOST_HOLDERS = 6
"""Of one tensor. A list may hold it a million times."""
_MANY_NODES = 500
_MOST_ATTACHED = 1000
"""Spelling out the path to each of a whole replay buffer's tensors would take seconds."""
_ELEMENTWISE = frozenset({
    "Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Pow", "Sqrt", "Log", "Exp", "Abs", "Clone", "ToCopy"
})  # fmt: skip


@dataclass
class Snapshot:
    """A graph, with the live nodes behind it. It keeps them alive, so it must not be kept."""

    graph: Graph
    live: list[LiveNode]
    numbers: dict[LiveNode, int]

    def find(self, values: Iterable[Any]) -> list[Node]:
        """The nodes of those tensors and edges that are in the graph."""
        return [self.node(live) for live in nodes.nodes_of(values) if live in self.numbers]

    def node(self, live: LiveNode) -> Node:
        return self.graph.nodes[self.numbers[live]]

    def variable(self, node: Node) -> torch.Tensor:
        tensor: torch.Tensor = self.live[node.index].variable
        return tensor

    def name_from(self, heap: Heap) -> None:
        for live, holders in _holders_by_node(heap).items():
            if live in self.numbers:
                self.node(live).holders = holders
        leaves = {node.leaf.identity: node for node in self.graph.nodes if node.leaf}
        for link in heap.tensors:
            node = leaves.get(id(link.value))
            if node and len(node.holders) < MOST_HOLDERS:
                node.holders += (heap.holder(link),)


def take(
    outputs: Sequence[Any],
    *,
    also: Iterable[Any] = (),
    limit: int | None = None,
    probe: bool | None = True,
    walked: dict[LiveNode, int] | None = None,
    freed: Collection[LiveNode] = (),
) -> Snapshot:
    """The graph under the outputs. It raises OverflowError past `limit` nodes.

    `also` are further tensors whose graphs are included, though they are not roots.
    `probe` is that of saves.read(), or None to leave the saves out.
    `walked` spares a second walk. A root that it lacks is described alone, without its inputs.
    `freed` are nodes that a call has just freed, of which few need to be looked at.
    """
    roots = nodes.nodes_of(outputs)
    numbers = walked or nodes.walk(roots + nodes.nodes_of(also), limit)
    if numbers is None:
        raise OverflowError(f"the graph has more than {limit:,} nodes")
    lone_roots = [root for root in dict.fromkeys(roots) if root not in numbers]
    if lone_roots:
        numbers = numbers | {root: index for index, root in enumerate(lone_roots, len(numbers))}

    described = _describe(numbers, set(lone_roots))
    if probe is not None:
        _add_saves(described, numbers, probe, freed)
    if not nodes.KNOWS_FORMS:
        scalars = nodes.nodes_of(filter(_is_scalar, outputs))
        _mark_scalars(described, [numbers[node] for node in scalars])
    graph = Graph(described, [numbers[root] for root in roots])
    return Snapshot(graph, list(numbers), numbers)


def _describe(numbers: dict[LiveNode, int], lone_roots: set[LiveNode]) -> list[Node]:
    described = []
    # Nodes share their equal names and shapes, which would otherwise take a third of the memory.
    names: dict[str, str] = {}
    shapes: dict[Shape | None, Shape | None] = {}
    for live, index in numbers.items():
        name = live.name()
        node = Node(index, names.setdefault(name, name), nodes.sequence(live))
        if live not in lone_roots:
            node.inputs = tuple([numbers.get(other) for other, _ in live.next_functions])
        shape = nodes.output_shape(live)
        node.shape = shapes.setdefault(shape, shape)
        record = record_of(live)
        if record is not None:
            node.stack = record.stack
            node.born = record.span.index
            node.step = record.span.step
        metadata = live.metadata
        node.ran_in = metadata.get(FREED_BY)
        node.earlier_holders = metadata.get(HELD, ())
        node.cuts = metadata.get(CUTS, ())
        if type(live) is ACCUMULATE_GRAD:
            variable = live.variable
            node.leaf = Leaf(id(variable), isinstance(variable, torch.nn.Parameter))
        described.append(node)
    return described


def _add_saves(
    described: list[Node], numbers: dict[LiveNode, int], probe: bool, freed: Collection[LiveNode]
) -> None:
    saving_types = set(filter(saves.may_save, set(map(type, numbers)))) - {ACCUMULATE_GRAD}
    # PyTorch tells of a freed save only by raising, which is slow. But the op of one line saves the
    # same each time, so in a large graph one freed node can stand for the others.
    freed_alike = set(freed) if len(freed) > _MANY_NODES else set()
    freed_saves: dict[object, tuple[Save, ...]] = {}
    for node, live in zip(described, numbers, strict=True):
        if type(live) not in saving_types:
            continue
        node.opaque = saves.is_opaque(live)
        node.reads_saves = saves.reads_saves(live)
        if node.opaque or live not in freed_alike:
            node.saves = _saves_of(live, probe=probe)
            continue
        constant_operands = tuple([index is None for index in node.inputs])
        key = type(live), id(node.stack), constant_operands
        if key not in freed_saves:
            freed_saves[key] = _saves_of(live, probe=probe)
        node.saves = freed_saves[key]


def _saves_of(live: LiveNode, *, probe: bool) -> tuple[Save, ...]:
    return tuple([save for save, _ in saves.read(live, probe=probe)])


def _is_scalar(output: object) -> bool:
    return isinstance(output, torch.Tensor) and output.numel() == 1


def _mark_scalars(described: list[Node], scalars: list[int]) -> None:
    """In torch 2.4 nodes tell no shapes. But an elementwise op makes a scalar only of scalars."""
    for index in scalars:
        node = described[index]
        if node.shape is not None:
            continue
        node.shape = ()
        if node.op in _ELEMENTWISE:
            scalars += [operand for operand in node.inputs if operand is not None]


def _holders_by_node(heap: Heap) -> dict[LiveNode, tuple[Holder, ...]]:
    by_node: dict[LiveNode, tuple[Holder, ...]] = {}
    for link in heap.tensors:
        node = nodes.graph_of(link.value)
        if node is None:
            continue
        holders = by_node.get(node, ())
        if len(holders) < MOST_HOLDERS:
            by_node[node] = (*holders, heap.holder(link))
    return by_node


def remember_holders(heap: Heap, history: History) -> None:
    """By the time that a reuse fails, the variable has usually been given a new value."""
    bound_by_line(history.held_graphs)
    for node, holders in _holders_by_node(heap).items():
        nodes.edges(node)  # Python has now seen the node, so it must not die recursively
        node.metadata.setdefault(HELD, holders)
        attributes = [str(holder) for holder in holders if holder.depth]
        if not attributes:
            continue
        record = record_of(node)
        if record:
            history.held_graphs.update(dict.fromkeys(attributes, record.stack))


def attached_identifiers(heap: Heap) -> set[str]:
    """The names under which the program holds tensors with graphs."""
    attached = [link for link in heap.tensors if nodes.graph_of(link.value)]
    return {heap.holder(link).identifier for link in attached[:_MOST_ATTACHED]}

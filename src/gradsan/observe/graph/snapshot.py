"""From live nodes to plain data."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.graph import Graph, Leaf, Node, Save, Shape
from gradsan.model.history import History
from gradsan.model.holder import Holder
from gradsan.observe.graph.records import CUTS, FREED_BY, HELD, record_of
from gradsan.observe.heap.holders import Heap

MOST_HOLDERS = 6
_MOST_ATTRIBUTES = 1000
_MANY_NODES = 500
_ELEMENTWISE = frozenset(
    {
        "Add",
        "Sub",
        "Rsub",
        "Mul",
        "Div",
        "Neg",
        "Pow",
        "Sqrt",
        "Log",
        "Exp",
        "Abs",
        "Clone",
        "ToCopy",
    }
)


@dataclass
class Snapshot:
    """A graph, with the live nodes behind it. It keeps them alive, so it must not outlive the question."""

    graph: Graph
    live: list[LiveNode]
    numbers: dict[LiveNode, int]

    def find(self, values: Iterable[Any]) -> list[Node]:
        """The nodes of those tensors and edges that are in the graph."""
        found = (self.numbers.get(nodes.node_of(value)) for value in values)
        return [self.graph.nodes[i] for i in found if i is not None]

    def node(self, live: LiveNode) -> Node:
        return self.graph.nodes[self.numbers[live]]

    def variable(self, node: Node) -> torch.Tensor:
        tensor: torch.Tensor = self.live[node.index].variable
        return tensor

    def name_from(self, heap: Heap) -> None:
        for live, found in _held(heap).items():
            if live in self.numbers:
                self.graph.nodes[self.numbers[live]].holders = found
        leaves = {node.leaf.identity: node for node in self.graph.nodes if node.leaf}
        for link in heap.tensors:
            if (node := leaves.get(id(link.value))) and len(node.holders) < MOST_HOLDERS:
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
    """The graph under the outputs, and under `also`, which are not roots. OverflowError past `limit` nodes.

    `probe` is that of saves.read, or None to leave the saves out. `walked` spares a second walk; a root that it
    lacks is described alone, without inputs. Of `freed`, which a call has just freed, few saves need to be looked at.
    """
    roots = [node for node in map(nodes.node_of, outputs) if node is not None]
    numbers = walked or nodes.walk(
        [*roots, *(node for node in map(nodes.node_of, also) if node is not None)], limit
    )
    if numbers is None:
        raise OverflowError(f"the graph has more than {limit:,} nodes")
    tops = [root for root in dict.fromkeys(roots) if root not in numbers]
    if tops:
        numbers = numbers | {top: index for index, top in enumerate(tops, len(numbers))}
    described = _describe(
        numbers, probe, set(freed) if len(freed) > _MANY_NODES else set(), set(tops)
    )
    if not nodes.KNOWS_FORMS:
        scalars = (
            nodes.node_of(one)
            for one in outputs
            if isinstance(one, torch.Tensor) and one.numel() == 1
        )
        _mark_scalars(described, [numbers[node] for node in scalars if node is not None])
    return Snapshot(Graph(described, [numbers[root] for root in roots]), list(numbers), numbers)


def _describe(
    numbers: dict[LiveNode, int], probe: bool | None, freed: set[LiveNode], tops: set[LiveNode]
) -> list[Node]:
    described, number = [], numbers.get
    saving = {
        kind for kind in set(map(type, numbers)) if probe is not None and saves.may_save(kind)
    }
    freed_saves: dict[object, tuple[Save, ...]] = {}
    # Nodes share their equal names and shapes, which would otherwise be a third of a snapshot's memory.
    names: dict[str, str] = {}
    shapes: dict[Shape | None, Shape | None] = {}
    for live, index in numbers.items():
        inputs = () if live in tops else tuple([number(other) for other, _ in live.next_functions])
        name, shape = live.name(), nodes.output_shape(live)
        described.append(
            node := Node(index, names.setdefault(name, name), nodes.sequence(live), inputs)
        )
        node.shape = shapes.setdefault(shape, shape)
        if (record := record_of(live)) is not None:
            node.stack, node.born, node.step = record.stack, record.span.index, record.span.step
        metadata = live.metadata
        node.ran_in = metadata.get(FREED_BY)
        node.earlier_holders = metadata.get(HELD, ())
        node.cuts = metadata.get(CUTS, ())
        if type(live) is ACCUMULATE_GRAD:
            variable = live.variable
            node.leaf = Leaf(id(variable), isinstance(variable, torch.nn.Parameter))
        elif type(live) in saving:
            node.opaque, node.reads_saves = saves.is_opaque(live), saves.reads_saves(live)
            if live in freed and not node.opaque:
                # PyTorch tells of a freed save only by raising, which is slow. One line's op saves the same each time.
                alike = type(live), id(node.stack), tuple([one is None for one in inputs])
                if alike not in freed_saves:
                    freed_saves[alike] = _saves_of(live, probe=bool(probe))
                node.saves = freed_saves[alike]
            else:
                node.saves = _saves_of(live, probe=bool(probe))
    return described


def _saves_of(live: LiveNode, *, probe: bool) -> tuple[Save, ...]:
    return tuple([save for save, _ in saves.read(live, probe=probe)])


def _mark_scalars(described: list[Node], pending: list[int]) -> None:
    """Where nodes do not tell their shapes: the operands of an elementwise op on one number are single numbers too."""
    for node in map(described.__getitem__, pending):
        if node.shape is None:
            node.shape = ()
            pending += [
                index for index in node.inputs if index is not None and node.op in _ELEMENTWISE
            ]


def _held(heap: Heap) -> dict[LiveNode, tuple[Holder, ...]]:
    found: dict[LiveNode, tuple[Holder, ...]] = {}
    for link in heap.tensors:
        node = nodes.settled_grad_fn(link.value) if link.value.requires_grad else None
        if node is not None and len(found.get(node, ())) < MOST_HOLDERS:
            found[node] = (*found.get(node, ()), heap.holder(link))
    return found


def remember_holders(heap: Heap, history: History) -> None:
    """By the time that a reuse fails, the variable has usually been given a new value."""
    for node, found in _held(heap).items():
        nodes.edges(node)
        node.metadata.setdefault(HELD, found)
        attributes = [str(holder) for holder in found if holder.depth]
        if (
            attributes
            and len(history.held_graphs) < _MOST_ATTRIBUTES
            and (record := record_of(node))
        ):
            history.held_graphs.update(dict.fromkeys(attributes, record.stack))


def attached_identifiers(heap: Heap) -> set[str]:
    attached = (
        link
        for link in heap.tensors
        if link.value.requires_grad and nodes.settled_grad_fn(link.value)
    )
    return {heap.holder(link).identifier for link in islice(attached, 1000)}

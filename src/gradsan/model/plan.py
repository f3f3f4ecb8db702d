"""The rules of PyTorch's engine, on a snapshot: what runs, what is freed and what fails."""

import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from gradsan.model.graph import Graph, Node, State


@dataclass(slots=True)
class Pass:
    """What one backward pass will do."""

    runs: list[Node]
    """In order, up to the node that fails."""
    frees: list[Node]
    blocked: Node | None
    uncertain: list[Node]
    """Nodes of which it cannot be known whether they fail."""

    @property
    def fails(self) -> bool | None:
        if self.blocked:
            return True
        return None if self.uncertain else False


class Ready(int):
    """Compares by priority alone, so that ties fall in the heap as they do in PyTorch's."""

    node: Node

    @classmethod
    def of(cls, node: Node) -> "Ready":
        task = cls(-node.sequence)
        task.node = node
        return task


def order(
    graph: Graph, inputs: Iterable[Node] | None = None, *, accumulates: bool = True
) -> list[Node]:
    """The nodes that a pass runs if none fails.

    A node waits for all its consumers. Of the nodes that are ready, the youngest goes first.
    """
    if inputs is not None:
        return _order_for_inputs(graph, inputs, accumulates=accumulates)
    if graph.whole_pass is None:
        reached = set(graph.below(graph.root_nodes))
        graph.whole_pass = _run_in_order(graph, reached, visited=reached, needed=reached)
    return list(graph.whole_pass)


def _order_for_inputs(graph: Graph, inputs: Iterable[Node], *, accumulates: bool) -> list[Node]:
    """Only the nodes on the way to the inputs run."""
    reached = set(graph.below(graph.root_nodes))
    wanted = reached.intersection(inputs)
    lowest = list(wanted)
    if not accumulates:  # grad() takes the gradient at an input without running its node
        lowest = [consumer for node in wanted for consumer in graph.consumers_of(node)]
    needed = set(graph.above(lowest))
    return _run_in_order(graph, reached, visited=needed | wanted, needed=needed)


def _run_in_order(
    graph: Graph, reached: set[Node], *, visited: set[Node], needed: set[Node]
) -> list[Node]:
    """`visited` nodes get their turn in the engine's queue, but only `needed` ones then run."""
    waiting = [0] * len(graph.nodes)
    for index in graph.roots:
        waiting[index] += 1
    for node in reached:
        for target in graph.inputs_of(node):
            waiting[target.index] += 1

    runs: list[Node] = []
    ready: list[Ready] = []
    targets = graph.root_nodes
    while True:
        arrived = []
        for target in targets:
            waiting[target.index] -= 1
            if not waiting[target.index] and target in visited:
                arrived.append(target)
        if len(arrived) == 1 and not ready:  # along a chain there is nothing to choose
            node = arrived[0]
        else:
            for target in arrived:
                heapq.heappush(ready, Ready.of(target))
            if not ready:
                return runs
            node = heapq.heappop(ready).node
        targets = []
        if node in needed:
            runs.append(node)
            targets = graph.inputs_of(node)


def fails(node: Node) -> bool | None:
    """Whether running the node raises. A built-in node unpacks all its saves, needed or not."""
    if node.saves and (node.has(State.FREED) or node.has(State.MODIFIED)):
        return node.reads_saves
    return None if node.opaque else False


def fails_once_freed(node: Node, *, is_custom: bool) -> bool | None:
    """Whether the node can run only once."""
    if is_custom:
        return node.reads_saves
    if node.saves or node.op == "CopySlices":
        return True
    return None if node.opaque else False


def plan_pass(
    graph: Graph,
    inputs: Iterable[Node] | None = None,
    *,
    accumulates: bool = True,
    retain_graph: bool = False,
    keep: Iterable[Node] = (),
) -> Pass:
    result = Pass(runs=[], frees=[], blocked=None, uncertain=[])
    for node in order(graph, inputs, accumulates=accumulates):
        verdict = fails(node)
        if verdict:
            result.blocked = node
            break
        if verdict is None:
            result.uncertain.append(node)
        result.runs.append(node)
    if not retain_graph:
        kept = set(graph.below(keep))
        result.frees = [node for node in result.runs if node not in kept and _holds_something(node)]
    return result


def _holds_something(node: Node) -> bool:
    return (bool(node.saves) or node.opaque) and not node.has(State.FREED)

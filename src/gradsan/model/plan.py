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
    doubts: list[Node]
    """Nodes of which it cannot be known whether they fail."""

    @property
    def fails(self) -> bool | None:
        return True if self.blocked else None if self.doubts else False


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
    """The nodes that a pass runs if none fails: a node waits for all its consumers, and the youngest goes first."""
    if inputs is None and graph.whole_pass is not None:
        return list(graph.whole_pass)
    reached = graph.below(graph.root_nodes)
    visited = needed = set(reached)
    if inputs is not None:
        wanted = visited.intersection(inputs)
        # grad() takes the gradient at an input without running its node; backward() runs it.
        needed = set(
            graph.above(
                wanted if accumulates else [c for n in wanted for c in graph.consumers_of(n)]
            )
        )
        visited = needed | wanted

    waiting = [0] * len(graph.nodes)
    for index in graph.roots + [
        index for user in reached for index in user.inputs if index is not None
    ]:
        waiting[index] += 1

    ready: list[Ready] = []
    runs, targets = [], graph.root_nodes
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
                break
            node = heapq.heappop(ready).node
        if node in needed:
            runs.append(node)
        targets = graph.inputs_of(node) if node in needed else []
    if inputs is None:
        graph.whole_pass = list(runs)
    return runs


def fails(node: Node) -> bool | None:
    """Whether running the node raises. A built-in node unpacks all its saves, needed or not."""
    if node.saves and (node.has(State.FREED) or node.has(State.MODIFIED)):
        return node.reads_saves
    return None if node.opaque else False


def fails_once_freed(node: Node, *, is_custom: bool) -> bool | None:
    """Whether the node can run only once."""
    if is_custom:
        return node.reads_saves
    return True if node.saves or node.op == "CopySlices" else None if node.opaque else False


def plan_pass(
    graph: Graph,
    inputs: Iterable[Node] | None = None,
    *,
    accumulates: bool = True,
    retain_graph: bool = False,
    keep: Iterable[Node] = (),
) -> Pass:
    runs, doubts, blocked = [], [], None
    for node in order(graph, inputs, accumulates=accumulates):
        verdict = fails(node)
        if verdict:
            blocked = node
            break
        if verdict is None:
            doubts.append(node)
        runs.append(node)
    kept = set(graph.below(keep))
    frees = (
        []
        if retain_graph
        else [node for node in runs if node not in kept and _holds_something(node)]
    )
    return Pass(runs, frees, blocked, doubts)


def _holds_something(node: Node) -> bool:
    return (bool(node.saves) or node.opaque) and not node.has(State.FREED)

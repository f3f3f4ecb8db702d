"""Which step, or which round of a loop without backward calls, added each node of a pile.

A finding's count, its picture and its plot all come from here, so they agree.
"""

from collections import defaultdict

from gradsan.model.graph import Graph, Node
from gradsan.model.held import MANY_TENSORS, HeldGraphs
from gradsan.model.site import Stack


def nodes_by_round(pile: HeldGraphs) -> dict[int, list[Node]]:
    """Oldest first. A spent pile's rounds have their steps' numbers. Others count from 1."""
    parts = _parts(pile.graph, _kept_nodes(pile))
    steps = _steps(pile.inner_nodes)
    if len(set(steps.values())) < pile.rounds // 2:  # no backward calls to count by
        return dict(enumerate(parts.values(), 1))
    trailing = _trailing_lines(pile.graph, parts, steps)
    rounds: dict[int, list[Node]] = defaultdict(list)
    for kept, nodes in parts.items():
        step = steps[kept]
        if kept.stack in trailing:
            step -= 1
        rounds[step] += nodes
    if len(rounds) < pile.rounds // 2:  # one tensor was computed from those of all the steps
        rounds.clear()
        for node, step in steps.items():
            rounds[step].append(node)
    if pile.unused:
        return {number: rounds[step] for number, step in enumerate(sorted(rounds), 1)}
    return dict(sorted(rounds.items()))


def sizes(rounds: dict[int, list[Node]]) -> dict[int, int]:
    """How many nodes each round added.

    The snapshot of a very large graph describes only a few rounds. The others get their mean.
    """
    described = {}
    for number, nodes in rounds.items():
        if any(node.inputs for node in nodes):
            described[number] = len(nodes)
    mean = round(sum(described.values()) / max(len(described), 1))
    return dict.fromkeys(rounds, mean) | described


def _kept_nodes(pile: HeldGraphs) -> list[Node]:
    """The nodes of the tensors in a collection, or those that a variable has held in turn."""
    kept = pile.graph.root_nodes
    if len(kept) < MANY_TENSORS:
        newest = pile.newest
        maker = (newest.stack, newest.name)
        kept = [node for node in pile.inner_nodes if (node.stack, node.name) == maker]
    return sorted(kept, key=lambda node: node.sequence)


def _parts(graph: Graph, kept: list[Node]) -> dict[Node, list[Node]]:
    """Each kept node with the nodes that no older one holds. The rest go with the newest."""
    parts: dict[Node, list[Node]] = {}
    taken = {node for node in graph.nodes if node.leaf}
    for top in kept:
        taken.add(top)
        parts[top] = part = [top]
        for node in part:  # a breadth-first search, with `part` as its queue
            for source in graph.inputs_of(node):
                if source not in taken:
                    taken.add(source)
                    part.append(source)
    parts[kept[-1]] += [node for node in graph.nodes if node not in taken]
    return parts


def _steps(nodes: list[Node]) -> dict[Node, int]:
    """A step is numbered when its backward call begins, so the newest nodes may have no number."""
    steps = {}
    latest = 0
    for node in sorted(nodes, key=lambda node: node.sequence):
        latest = max(latest, node.step or 0)
        steps[node] = node.step or latest + 1
    return steps


def _trailing_lines(
    graph: Graph, parts: dict[Node, list[Node]], steps: dict[Node, int]
) -> set[Stack]:
    """The lines that come after their step's backward call, as `losses.append(loss.clone())` does.

    A node has the step of the next call, so their nodes are always one step later than the inputs.
    """
    trailing = {kept.stack for kept in parts}
    for kept, nodes in parts.items():
        steps_of_inputs: set[int | None] = set()
        for node in nodes:
            steps_of_inputs.update(map(steps.get, graph.inputs_of(node)))
        if kept.inputs and steps[kept] - 1 not in steps_of_inputs:
            trailing.discard(kept.stack)
    return trailing

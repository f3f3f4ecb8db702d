"""The picture of whole graphs that gradsan.draw gives."""

from collections.abc import Callable, Hashable
from itertools import pairwise

from gradsan.model import plan
from gradsan.model.graph import Graph, Node, State
from gradsan.model.picture import Picture
from gradsan.model.words import count, listing
from gradsan.report.pictures.groups import Group, singly
from gradsan.report.pictures.sketch import Replay, Sketch

UNFOLDED_NODES = 30
_MOST_ALONE = 8
_MOST_ROOTS_APART = 3
"""With more roots, a box tells only whether its nodes are shared, and not by which roots."""
_ROOM_INSIDE = 5000


def step_bands(steps: set[int], *, last: int = 2, unit: str = "step") -> dict[int, str]:
    """A band for the steps at each end, and one for those between."""
    ordered = sorted(steps)
    bands = {step: f"{unit} {step}" for step in ordered}
    middle = ordered[1:-last]
    if len(middle) > 1:
        bands.update(dict.fromkeys(middle, f"{unit}s {middle[0]} to {middle[-1]}"))
    return bands


def _bands(graph: Graph, step_now: int | None) -> Callable[[Node], str]:
    steps = {}
    for node in graph.nodes:
        step = node.step or step_now
        if step and node.stack and not node.leaf:
            steps[node] = step
    if len(set(steps.values())) > 1:
        names = step_bands(set(steps.values()))
        bands = {node: names[step] for node, step in steps.items()}
    else:
        # In a program that is not watched, only the freed saves tell that a part is older.
        freed = [node for node in graph.nodes if node.has(State.FREED)]
        bands = {node: "used up" for node in graph.below(freed) if not node.leaf}
    return lambda node: bands.get(node, "")


def overview(graph: Graph, step_now: int | None, *, modules_inferred: bool) -> Picture:
    result = plan.plan_pass(graph)
    sketch = Sketch(graph, Replay(result.runs, result.blocked), _bands(graph, step_now))
    sketch.invalid = set(graph.nodes)
    sketch.room = _ROOM_INSIDE
    roots = list(dict.fromkeys(graph.root_nodes))
    reached_by = _reached_by(graph, roots)
    shared = [node for node in graph.nodes if reached_by[node].bit_count() > 1]
    for node in roots:
        sketch.marks[node].append("output")
    for node in shared:
        sketch.marks[node].append("shared")
    to_failure: list[Node] = []
    if result.blocked:
        to_failure = graph.route(roots, lambda node: node is result.blocked) or []

    is_small = len(graph.nodes) <= UNFOLDED_NODES
    if is_small:
        groups = singly(graph.nodes[::-1])
    else:
        groups = _folded(sketch, roots, reached_by, to_failure[-1:])
    for group in groups:
        sketch.add(group)
    for user, source in pairwise(to_failure):
        sketch.emphasize(source, user, "path")

    sentences = [f"{count(len(graph.nodes), 'node')}; arrows follow the forward pass."]
    if len(groups) < len(graph.nodes):
        sentences.append(_what_was_folded(groups))
    if len(roots) > 1:
        sentences.append(f"The tensors share {count(len(shared), 'node')}.")
    if to_failure:
        sentences.append("backward() would fail at the end of the thick arrows.")
    if modules_inferred and not is_small:
        sentences.append("The modules of ops without parameters are inferred.")
    return sketch.finish(" ".join(sentences))


def _reached_by(graph: Graph, roots: list[Node]) -> dict[Node, int]:
    """For each node, a bit for each root that reaches it."""
    bits = dict.fromkeys(graph.nodes, 0)
    for position, root in enumerate(roots):
        bits[root] = 1 << position
    for node in plan.order(graph):
        for source in graph.inputs_of(node):
            bits[source] |= bits[node]
    return bits


def _folded(
    sketch: Sketch, roots: list[Node], reached_by: dict[Node, int], failing: list[Node]
) -> list[Group]:
    """A few important nodes get a box each. The rest are folded, but never across one of those."""
    graph = sketch.graph

    def is_boundary(node: Node) -> bool:
        for user in graph.consumers_of(node):
            if reached_by[user] != reached_by[node] or sketch.band(user) != sketch.band(node):
                return True
        return False

    ops = [node for node in graph.nodes if not node.leaf]
    named = [node for node in ops if node.holders]
    important = [*roots, *failing, *filter(is_boundary, ops), *named]
    alone = list(dict.fromkeys(important))[:_MOST_ALONE]

    def part(node: Node) -> Hashable:
        if node in alone:
            return node
        owners = reached_by[node]
        if len(roots) > _MOST_ROOTS_APART:
            owners = owners.bit_count() > 1
        stretch = 1  # leaves go with the ops that follow the first important node
        if not node.leaf:
            stretch = sum(other.sequence < node.sequence for other in alone)
        return sketch.band(node), owners, stretch

    return sketch.folder.fold(graph.nodes, part)


def _what_was_folded(groups: list[Group]) -> str:
    reasons = []
    if any(len(group.nodes) > 1 and group.nodes[0].leaf for group in groups):
        reasons.append("parameters")
    reasons += [group.reason for group in groups if group.reason]
    return f"Folded into {count(len(groups), 'box', 'boxes')}: {listing(reasons, 6)}."

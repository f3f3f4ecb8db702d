"""The picture of whole graphs that gradsan.draw gives."""

from collections.abc import Callable, Hashable
from itertools import pairwise

from gradsan.model import plan
from gradsan.model.graph import Graph, Node, State
from gradsan.model.picture import Picture
from gradsan.model.words import count, listing
from gradsan.report.pictures.groups import Group
from gradsan.report.pictures.sketch import Replay, Sketch

UNFOLDED_NODES = 30
_MOST_ALONE, _ROOM_INSIDE = 8, 5000


def step_bands(steps: set[int], *, last: int = 2, unit: str = "step") -> dict[int, str]:
    """A band for the steps at each end, and one for those between."""
    ordered = sorted(steps)
    middle = ordered[1:-last]
    bands = {step: f"{unit} {step}" for step in ordered}
    return bands | (
        dict.fromkeys(middle, f"{unit}s {middle[0]} to {middle[-1]}") if len(middle) > 1 else {}
    )


def _bands(graph: Graph, step_now: int | None) -> Callable[[Node], str]:
    steps = {node: node.step or step_now for node in graph.nodes if node.stack and not node.leaf}
    if len(known := {step for step in steps.values() if step}) > 1:
        names = step_bands(known)
        return lambda node: names.get(steps.get(node) or 0, "")
    # Unwatched, only the freed saves tell that a part is older.
    used = {
        node for node in graph.below(n for n in graph.nodes if n.has(State.FREED)) if not node.leaf
    }
    return lambda node: "used up" * (node in used)


def overview(graph: Graph, step_now: int | None, *, modules_inferred: bool) -> Picture:
    result = plan.plan_pass(graph)
    sketch = Sketch(graph, Replay(result.runs, result.blocked), _bands(graph, step_now))
    sketch.spoiled = set(graph.nodes)
    sketch.room = _ROOM_INSIDE
    roots = list(dict.fromkeys(graph.root_nodes))
    users = _users(graph, roots)
    shared = {node for node in graph.nodes if users[node].bit_count() > 1}
    for node in roots:
        sketch.marks[node].append("output")
    for node in shared:
        sketch.marks[node].append("shared")
    way = graph.route(roots, lambda node: node is result.blocked) if result.blocked else None

    def is_boundary(node: Node) -> bool:
        outside = (
            users[user] != users[node] or sketch.band(user) != sketch.band(node)
            for user in graph.consumers_of(node)
        )
        return not node.leaf and any(outside)

    named = [node for node in graph.nodes if node.holders and not node.leaf]
    important = [*roots, *(way or [])[-1:], *filter(is_boundary, graph.nodes), *named]
    alone = sorted(list(dict.fromkeys(important))[:_MOST_ALONE], key=lambda node: node.sequence)

    def part(node: Node) -> Hashable:
        if node in alone:
            return node
        whose = users[node] if len(roots) <= 3 else node in shared
        return (
            sketch.band(node),
            whose,
            bool(node.leaf) or sum(other.sequence < node.sequence for other in alone),
        )

    small = len(graph.nodes) <= UNFOLDED_NODES
    groups = (
        [Group([node]) for node in graph.nodes[::-1]]
        if small
        else sketch.folder.fold(graph.nodes, part)
    )
    for group in groups:
        sketch.add(group)
    for user, source in pairwise(way or ()):
        sketch.emphasize(source, user, "path")
    caption = _caption(graph, groups, len(shared) if len(roots) > 1 else None, fails=bool(way))
    return sketch.finish(
        caption
        + " The modules of ops without parameters are inferred." * (modules_inferred and not small)
    )


def _users(graph: Graph, roots: list[Node]) -> dict[Node, int]:
    """For each node, a bit for each root that reaches it."""
    bits = dict.fromkeys(graph.nodes, 0) | {root: 1 << i for i, root in enumerate(roots)}
    for node in plan.order(graph):
        for source in graph.inputs_of(node):
            bits[source] |= bits[node]
    return bits


def _caption(graph: Graph, groups: list[Group], shared: int | None, *, fails: bool) -> str:
    sentences = [f"{count(len(graph.nodes), 'node')}; arrows follow the forward pass."]
    if len(groups) < len(graph.nodes):
        reasons = ["parameters"] * any(
            n.leaf and len(g.nodes) > 1 for g in groups for n in g.nodes[:1]
        )
        reasons += [group.reason for group in groups if group.reason]
        sentences.append(
            f"Folded into {count(len(groups), 'box', 'boxes')}: {listing(reasons, 6)}."
        )
    if shared is not None:
        sentences.append(f"The tensors share {count(shared, 'node')}.")
    return " ".join(sentences + ["backward() would fail at the end of the thick arrows."] * fails)

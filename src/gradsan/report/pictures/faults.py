"""Pictures of just the way that matters to a finding."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from itertools import groupby, pairwise

from gradsan.model.events import Call
from gradsan.model.graph import Node
from gradsan.model.picture import Box, Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site, innermost
from gradsan.report.pictures.groups import Group, by_line, squeezed
from gradsan.report.pictures.sketch import Replay, Sketch

_STRETCH = 3
LEGEND = "Arrows follow the forward pass; backward() walks them in reverse."


def _sketch(
    scene: Scene, failing: Node | None, band: Callable[[Node], str] = lambda node: ""
) -> Sketch:
    sketch = Sketch(scene.graph, Replay.of(scene, failing), band)
    sketch.leaf_names = scene.leaf_names
    return sketch


def _add_way(sketch: Sketch, way: list[Node]) -> None:
    """`way` goes down, as a route does. Those of its nodes that have a box keep it."""
    new = [node for node in reversed(way) if node not in sketch.box_of]
    for _, run in groupby(new, sketch.band):
        for group in squeezed(by_line(list(run)), _STRETCH):
            sketch.add(group)
    for user, source in pairwise(way):
        sketch.emphasize(source, user, "path")


def _add_sources(sketch: Sketch, node: Node) -> None:
    """All that the node was computed from and that has no box yet, in one box for each band."""

    def part(other: Node) -> Hashable:
        if other in sketch.folder.weights:
            return None
        return bool(other.leaf) or sketch.band(other)

    sources = [other for other in sketch.graph.below([node]) if other not in sketch.box_of]
    for group in sketch.folder.gather(sources, part):
        sketch.add(group)


def _add_call(sketch: Sketch, call: Call, band: str, remark: str) -> int:
    marks = ["fails"] if sketch.replay.failing else []
    return sketch.event(call.api, innermost(call.stack), band, remark, *marks)


def _finish(sketch: Sketch) -> Picture:
    shown, total = len(sketch.box_of), len(sketch.graph.nodes)
    if shown == total:
        return sketch.finish(LEGEND)
    return sketch.finish(f"{LEGEND} Of the graph's {total:,} nodes, the picture shows {shown:,}.")


@dataclass
class Reused:
    """A value whose graph two calls go through."""

    name: str
    node: Node
    user: Node | None
    """The new node that takes it."""
    earlier: Call
    spent: list[Node]
    """The nodes that cannot, or should not, run again, in the order of the pass."""
    is_stale: bool
    """The second call does not fail."""


def reuse(
    scene: Scene, value: Reused, band: Callable[[Node], str], step_bands: dict[int, str]
) -> Picture:
    graph, earlier = scene.graph, value.earlier
    failing = None if value.is_stale else value.spent[0]
    sketch = _sketch(scene, failing, band)
    spent = set(value.spent)
    if failing:
        sketch.spoiled = spent
    below = graph.route([value.node], spent.__contains__) or [value.node]
    above = graph.route(graph.root_nodes, lambda node: node is value.user) or []
    own_line = by_line(below)[0].nodes
    own_nodes = next(list(run) for _, run in groupby(own_line, band))
    sketch.add(Group(own_nodes[::-1], value.name)).marks.append("fault")
    _add_way(sketch, below)

    outcome = "frees its saves"
    if value.is_stale or earlier.retains:
        outcome = "keeps this graph" if earlier.retains else "runs this graph"
    first = sketch.event(
        earlier.api,
        innermost(earlier.stack),
        step_bands.get(earlier.step, ""),
        f"earlier call: {outcome}",
    )
    sketch.join(sketch.box_of[below[-1]], first, "event")

    _add_way(sketch, above)
    if above:
        sketch.emphasize(value.node, above[-1], "fault", "used again,\nwith its graph")
    top = above[0] if above else value.node
    if failing and failing not in sketch.box_of:  # the pass gets to another old value first
        way = graph.route(sketch.box_of, lambda node: node is failing)
        _add_way(
            sketch, way or graph.route(graph.root_nodes, lambda node: node is failing) or [failing]
        )
    _add_sources(sketch, value.node)
    outcome = "gets the old values" if value.is_stale else "needs them, and FAILS"
    second = _add_call(
        sketch, scene.call, step_bands.get(scene.call.step, ""), f"later call: {outcome}"
    )
    sketch.join(sketch.box_of[top], second, "path")
    return _finish(sketch)


def _add_fault(sketch: Sketch, call: Call, node: Node, remark: str, outcome: str) -> Box:
    """The node at fault, with the way down to it from the call."""
    way = sketch.graph.route(sketch.graph.root_nodes, lambda other: other is node) or [node]
    box = sketch.add(Group([node]))
    box.marks.append("fault")
    box.remark = remark
    _add_way(sketch, way)
    sketch.join(sketch.box_of[way[0]], _add_call(sketch, call, "", outcome), "path")
    _add_sources(sketch, node)
    return box


def overwritten(scene: Scene, saver: Node, tensor: str, write: Site | None) -> Picture:
    sketch = _sketch(scene, saver)
    sketch.spoiled = [saver]
    _add_fault(sketch, scene.call, saver, f"saves {tensor}", "needs the old values, and FAILS")
    if write:
        sketch.join(
            sketch.box_of[saver],
            sketch.event("the write", write, "", "overwrites what it saved"),
            "event",
        )
    return _finish(sketch)


def wrong_gradients(scene: Scene, node: Node) -> Picture:
    sketch = _sketch(scene, node)
    _add_fault(sketch, scene.call, node, "returns the wrong gradients", "FAILS")
    return _finish(sketch)


def not_finite(scene: Scene, node: Node, remark: str) -> Picture:
    sketch = _sketch(scene, None)
    _add_fault(sketch, scene.call, node, remark, "passes it on").marks.append("nan")
    return _finish(sketch)


def flat(scene: Scene, node: Node, lost: Collection[int], name: str) -> Picture:
    """`lost` are the leaves with no other way to the loss. The others under the node get a gradient elsewhere."""
    sketch = _sketch(scene, None)
    leaves = [
        other for other in scene.graph.below([node]) if other.leaf and other.leaf.identity in lost
    ]
    if leaves:
        box = sketch.add(Group(leaves))
        if name and len(leaves) > 1:
            box.op = f"of {name}"
        box.remark = "every gradient here is zero"
    # In one box with the other sources, their ops would seem to have a way round the node.
    starved = set(scene.graph.above(leaves))
    between = [
        other for other in scene.graph.below([node])[1:] if other in starved and not other.leaf
    ]
    for group in sketch.folder.gather(between, lambda other: None):
        sketch.add(group)
    _add_fault(
        sketch,
        scene.call,
        node,
        "turns every gradient into zero",
        f"sends only zeros past {node.op}",
    )
    return _finish(sketch)

"""Pictures of just the path through the graph that matters to a finding."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from itertools import groupby, pairwise

from gradsan.model.events import Call
from gradsan.model.graph import Graph, Node
from gradsan.model.picture import Box, Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site, innermost
from gradsan.report.pictures.groups import Group, along_path, by_line
from gradsan.report.pictures.sketch import Replay, Sketch, leaves_among

LEGEND = "Arrows follow the forward pass; backward() walks them in reverse."


def _sketch(
    scene: Scene, failing: Node | None, band: Callable[[Node], str] = lambda node: ""
) -> Sketch:
    sketch = Sketch(scene.graph, Replay.of(scene, failing), band)
    sketch.leaf_names = scene.leaf_names
    return sketch


def _add_path(sketch: Sketch, path: list[Node]) -> None:
    """`path` goes from the loss down. Those of its nodes that have a box keep it."""
    new = [node for node in reversed(path) if node not in sketch.box_of]
    for _, run in groupby(new, sketch.band):
        for group in along_path(list(run)):
            sketch.add(group)
    for user, source in pairwise(path):
        sketch.emphasize(source, user, "path")


def _path_to(graph: Graph, starts: Iterable[Node], goal: Node | None) -> list[Node]:
    return graph.route(starts, lambda node: node is goal) or []


def _add_sources(sketch: Sketch, node: Node) -> None:
    """Adds all that the node was computed from and that has no box, in one box for each band."""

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
    shown = len(sketch.box_of)
    total = len(sketch.graph.nodes)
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
    """The old value, the earlier call below it, and the path by which the later call gets to it."""
    graph = scene.graph
    failing = None if value.is_stale else value.spent[0]
    sketch = _sketch(scene, failing, band)
    spent = set(value.spent)
    if failing:
        sketch.invalid = spent

    below = graph.route([value.node], spent.__contains__) or [value.node]
    _, same_line_and_band = next(groupby(by_line(below)[0].nodes, band))
    sketch.add(Group(list(same_line_and_band)[::-1], value.name)).marks.append("fault")
    _add_path(sketch, below)
    earlier = _add_earlier_call(sketch, value, step_bands.get(value.earlier.step, ""))
    sketch.join(sketch.box_of[below[-1]], earlier, "event")

    above = _path_to(graph, graph.root_nodes, value.user)
    top = value.node
    if above:
        _add_path(sketch, above)
        sketch.emphasize(value.node, above[-1], "fault", "used again,\nwith its graph")
        top = above[0]
    if failing and failing not in sketch.box_of:  # the pass gets to another old value first
        path = _path_to(graph, sketch.box_of, failing) or _path_to(graph, graph.root_nodes, failing)
        _add_path(sketch, path or [failing])
    _add_sources(sketch, value.node)

    outcome = "gets the old values" if value.is_stale else "needs them, and FAILS"
    later_band = step_bands.get(scene.call.step, "")
    later = _add_call(sketch, scene.call, later_band, f"later call: {outcome}")
    sketch.join(sketch.box_of[top], later, "path")
    return _finish(sketch)


def _add_earlier_call(sketch: Sketch, value: Reused, band: str) -> int:
    call = value.earlier
    if call.retains:
        outcome = "keeps this graph"
    elif value.is_stale:
        outcome = "runs this graph"
    else:
        outcome = "frees its saves"
    return sketch.event(call.api, innermost(call.stack), band, f"earlier call: {outcome}")


def _add_fault(sketch: Sketch, call: Call, node: Node, remark: str, outcome: str) -> Box:
    """The node at fault, with the path down to it from the call."""
    path = _path_to(sketch.graph, sketch.graph.root_nodes, node) or [node]
    box = sketch.add(Group([node]))
    box.marks.append("fault")
    box.remark = remark
    _add_path(sketch, path)
    sketch.join(sketch.box_of[path[0]], _add_call(sketch, call, "", outcome), "path")
    _add_sources(sketch, node)
    return box


def overwritten(scene: Scene, saver: Node, tensor: str, write: Site | None) -> Picture:
    sketch = _sketch(scene, saver)
    sketch.invalid = [saver]
    _add_fault(sketch, scene.call, saver, f"saves {tensor}", "needs the old values, and FAILS")
    if write:
        event = sketch.event("the write", write, "", "overwrites what it saved")
        sketch.join(sketch.box_of[saver], event, "event")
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
    """A node that zeroes gradients. `lost` are the leaves with no other path to the loss."""
    sketch = _sketch(scene, None)
    below = scene.graph.below([node])
    leaves = leaves_among(below, lost)
    if leaves:
        box = sketch.add(Group(leaves))
        if name and len(leaves) > 1:
            box.op = f"of {name}"
        box.remark = "every gradient here is zero"
    # In one box with the other sources, the ops above those leaves would seem to bypass the node.
    starved = set(scene.graph.above(leaves))
    between = [other for other in below[1:] if other in starved and not other.leaf]
    for group in sketch.folder.gather(between, lambda other: None):
        sketch.add(group)
    outcome = f"sends only zeros past {node.op}"
    _add_fault(sketch, scene.call, node, "turns every gradient into zero", outcome)
    return _finish(sketch)

"""Pictures for faults that lie beside the graph, or where it ends.

Each shows the whole graph, with the fault marked on it.
"""

from collections.abc import Collection, Hashable
from dataclasses import replace

from gradsan.model.events import Call, Cut
from gradsan.model.graph import Graph, Node
from gradsan.model.picture import Box, Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, size
from gradsan.report.pictures.faults import LEGEND
from gradsan.report.pictures.groups import Group, along_path
from gradsan.report.pictures.sketch import Replay, Sketch, leaves_among

_MOST_BOXES = 8
_MOST_USERS = 3


def _sketch(scene: Scene, *, fails: bool = False) -> Sketch:
    """A call that fails over a missing graph does so outside any node, so it has no replay."""
    sketch = Sketch(scene.graph, Replay() if fails else Replay.of(scene))
    sketch.leaf_names = scene.leaf_names
    return sketch


def _whole(sketch: Sketch, apart: Collection[Node] = (), left_out: int = 0) -> Sketch:
    """Adds the graph, but for its last `left_out` nodes.

    The roots and the ops in `apart` each get a box of their own, and its leaves one together.
    """
    graph = sketch.graph
    leaves = [node for node in apart if node.leaf]
    if leaves:
        sketch.add(Group(leaves))
    alone = [node for node in dict.fromkeys([*graph.root_nodes, *apart]) if not node.leaf]
    del alone[_MOST_BOXES:]

    def part(node: Node) -> Hashable:
        if node in alone:
            return node
        if node.leaf:
            return "leaves"
        return sum(other.sequence < node.sequence for other in alone)

    shown = graph.nodes[: len(graph.nodes) - left_out]
    others = [node for node in shown if node not in sketch.box_of]
    for group in sketch.folder.fold(others, part, _MOST_BOXES + len(alone)):
        sketch.add(group)
    return sketch


def _finish(
    sketch: Sketch, call: Call, outcome: str, *marks: str, after: Collection[int] = ()
) -> Picture:
    end = sketch.event(call.api, innermost(call.stack), "", outcome, *marks)
    for index in after or {sketch.box_of[root] for root in sketch.graph.root_nodes}:
        sketch.join(index, end, "event")
    return sketch.finish(LEGEND)


def _mark(sketch: Sketch, node: Node, remark: str) -> Box:
    box = sketch.picture.boxes[sketch.box_of[node]]
    box.remark = remark
    box.marks.append("fault")
    return box


def at_cut(scene: Scene, cut: Cut, what: str, outcome: str, *, fails: bool) -> Picture:
    """The graph that led up to a cut, as far as it was traced, and that which took its result."""
    severed, source = _severed_nodes(scene.graph, cut)
    users = _users_of(scene, cut)[:_MOST_USERS]
    extended = replace(scene, graph=Graph([*scene.graph.nodes, *severed], scene.graph.roots))
    sketch = _whole(_sketch(extended, fails=fails), users, left_out=len(severed))
    for group in along_path(severed):
        sketch.add(group).saves = ["What it saved was not recorded."]
    here = sketch.event(what, innermost(cut.stack), "", "the graph is cut here", "fault")
    if source:
        sketch.join(sketch.box_of[source], here, "plain")
    if len(severed) == len(cut.path) and cut.leaves:
        title = count(len(cut.leaves), "leaf", "leaves")
        leaves = sketch.event(title, None, "", "no gradient comes this way", "leaf")
        first = sketch.box_of[severed[0]] if severed else here
        sketch.join(leaves, first, "event")
    for user in users:
        sketch.join(here, sketch.box_of[user], "fault", "plain numbers")
    marks = ["fails"] if fails else []
    after = [] if scene.graph.roots else [here]
    return _finish(sketch, scene.call, outcome, *marks, after=after)


def _severed_nodes(graph: Graph, cut: Cut) -> tuple[list[Node], Node | None]:
    """Stand-ins for the nodes before a cut that the graph lacks, and the node that was cut."""
    by_sequence = {node.sequence: node for node in graph.nodes if not node.leaf}
    missing = []
    source = None
    for step in cut.path:
        source = by_sequence.get(step.sequence)
        if source:
            break
        missing.append(step)
    severed = []
    for index, step in enumerate(reversed(missing), len(graph.nodes)):
        inputs = (source.index,) if source else ()
        source = Node(index, step.name, step.sequence, inputs, shape=step.shape, stack=step.stack)
        severed.append(source)
    return severed, source


def _users_of(scene: Scene, cut: Cut) -> list[Node]:
    """The ops that took the cut value, and the new leaves that were made of it."""
    new_leaves = set()
    for identity, sources in scene.call.rewrapped.items():
        if any(cut in part for part in sources):
            new_leaves.add(identity)
    users = []
    for node in scene.graph.nodes:
        if cut in node.cuts or (node.leaf and node.leaf.identity in new_leaves):
            users.append(node)
    return users


def without_graph(scene: Scene, site: Site | None, what: str) -> Picture:
    """A cause that no graph leads up to, so that nothing joins it to the optimizers' weights."""
    sketch = _sketch(scene, fails=True)
    here = sketch.event(what, site, "", "so the loss has no graph", "fault")
    sketch.event(count(len(scene.owners), "weight"), None, "", "no arrow leads to the loss", "leaf")
    return _finish(sketch, scene.call, "finds no way back, and FAILS", "fails", after=[here])


def unused_input(scene: Scene, name: str, made: Site | None, leaves: Collection[int]) -> Picture:
    """`leaves` are those that the input was computed from."""
    sources = leaves_among(scene.graph.nodes, leaves)
    sketch = _whole(_sketch(scene, fails=True), sources)
    here = sketch.event(name, made, "", "no arrow leads from it to the output", "fault")
    if sources:
        sketch.join(sketch.box_of[sources[0]], here, "event")
    return _finish(sketch, scene.call, f"asks for the gradient of {name}, and FAILS", "fails")


def constant(scene: Scene, producer: Call, name: str, join: Node) -> Picture:
    users = []
    for node in scene.graph.nodes:
        if any(cut.call is producer for cut in node.cuts):
            users.append(node)
    users = users[:_MOST_USERS] or [join]
    sketch = _whole(_sketch(scene), users)
    here = sketch.event(name, innermost(producer.stack), "", "a gradient without a graph", "fault")
    for user in users:
        sketch.join(here, sketch.box_of[user], "fault", "plain numbers")
    return _finish(sketch, scene.call, f"sends nothing back through {name}")


def untrained(scene: Scene, leaves: Collection[int], name: str, cause: Site | None) -> Picture:
    reached = leaves_among(scene.graph.nodes, leaves)
    sketch = _whole(_sketch(scene), reached)
    if reached:
        box = _mark(sketch, reached[0], "is in the graph, and is not updated")
        if len(reached) > 1:
            box.op = box.title
        box.title = name
    else:
        sketch.event(name, cause, "", "is not in this graph, so it gets no gradient", "fault")
    return _finish(sketch, scene.call, "")


def non_leaf(graph: Graph, read: Site) -> Picture:
    sketch = _whole(Sketch(graph, Replay()))
    root = graph.root_nodes[0]
    _mark(sketch, root, "made by an op, so not a leaf")
    sketch.join(sketch.box_of[root], sketch.event(".grad", read, "", "is None"), "event")
    return sketch.finish(f"{LEGEND} Only leaves get a .grad.")


def retained(scene: Scene, kept_bytes: int) -> Picture:
    outcome = f"keeps all {size(kept_bytes)}, and nothing uses it again"
    return _finish(_whole(_sketch(scene)), scene.call, outcome, "fault")

"""Pictures for faults that lie beside the graph, or where it ends: the whole graph, with the fault marked on it."""

from collections.abc import Collection
from dataclasses import replace

from gradsan.model.events import Call, Cut
from gradsan.model.graph import Graph, Node
from gradsan.model.picture import Box, Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, size
from gradsan.report.pictures.faults import LEGEND
from gradsan.report.pictures.groups import Group, by_line, squeezed
from gradsan.report.pictures.sketch import Replay, Sketch

_MOST_BOXES = 8


def _sketch(scene: Scene, *, fails: bool = False) -> Sketch:
    """A call that fails over a missing graph does so outside any node, so it has no replay."""
    sketch = Sketch(scene.graph, Replay() if fails else Replay.of(scene))
    sketch.leaf_names = scene.leaf_names
    return sketch


def _whole(sketch: Sketch, apart: Collection[Node] = (), beside: int = 0) -> Sketch:
    """`apart` get boxes of their own, the leaves among them one together. The last `beside` nodes are left out."""
    graph = sketch.graph
    leaves = [node for node in apart if node.leaf]
    alone = [node for node in dict.fromkeys([*graph.root_nodes, *apart]) if not node.leaf][
        :_MOST_BOXES
    ]
    if leaves:
        sketch.add(Group(leaves))

    def part(node: Node) -> object:
        return (
            node
            if node in alone
            else bool(node.leaf) or -1 - sum(one.sequence < node.sequence for one in alone)
        )

    others = [
        node for node in graph.nodes[: len(graph.nodes) - beside] if node not in sketch.box_of
    ]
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
    """The graph that led up to a cut, as far as it was traced, and the graph that its result went into."""
    nodes, made = (
        list(scene.graph.nodes),
        {node.sequence: node for node in scene.graph.nodes if not node.leaf},
    )
    shared = next((i for i, step in enumerate(cut.way) if step.sequence in made), len(cut.way))
    source = made[cut.way[shared].sequence] if shared < len(cut.way) else None
    for step in reversed(cut.way[:shared]):
        inputs = (source.index,) if source else ()
        nodes.append(
            source := Node(
                len(nodes), step.name, step.sequence, inputs, shape=step.shape, stack=step.stack
            )
        )
    rewrapped = {
        key for key, sources in scene.call.rewrapped.items() if any(cut in part for part in sources)
    }
    users = [
        n for n in scene.graph.nodes if cut in n.cuts or (n.leaf and n.leaf.identity in rewrapped)
    ][:3]
    extended = replace(scene, graph=Graph(nodes, scene.graph.roots))
    sketch = _whole(_sketch(extended, fails=fails), users, shared)
    way = squeezed(by_line(nodes[len(nodes) - shared :]), 3)
    for group in way:
        sketch.add(group).saves = ["What it saved was not recorded."]
    here = sketch.event(what, innermost(cut.stack), "", "the graph is cut here", "fault")
    if source:
        sketch.join(sketch.box_of[source], here, "plain")
    if shared == len(cut.way) and cut.leaves:
        weights = sketch.event(
            count(len(cut.leaves), "leaf", "leaves"), None, "", "no gradient comes this way", "leaf"
        )
        sketch.join(weights, sketch.box_of[way[0].nodes[0]] if way else here, "event")
    for user in users:
        sketch.join(here, sketch.box_of[user], "fault", "plain numbers")
    return _finish(
        sketch, scene.call, outcome, *["fails"] * fails, after=() if scene.graph.roots else [here]
    )


def without_graph(scene: Scene, site: Site | None, what: str) -> Picture:
    """For a cause that no graph leads up to, so that nothing joins it to the optimizers' weights."""
    sketch = _sketch(scene, fails=True)
    here = sketch.event(what, site, "", "so the loss has no graph", "fault")
    sketch.event(count(len(scene.owners), "weight"), None, "", "no arrow leads to the loss", "leaf")
    return _finish(sketch, scene.call, "finds no way back, and FAILS", "fails", after=[here])


def unused_input(scene: Scene, name: str, made: Site | None, leaves: Collection[int]) -> Picture:
    """`leaves` are those that the input was computed from."""
    sources = [node for node in scene.graph.nodes if node.leaf and node.leaf.identity in leaves]
    sketch = _whole(_sketch(scene, fails=True), sources)
    here = sketch.event(name, made, "", "no arrow leads from it to the output", "fault")
    if sources:
        sketch.join(sketch.box_of[sources[0]], here, "event")
    return _finish(sketch, scene.call, f"asks for the gradient of {name}, and FAILS", "fails")


def constant(scene: Scene, producer: Call, name: str, join: Node) -> Picture:
    users = [node for node in scene.graph.nodes if any(cut.call is producer for cut in node.cuts)][
        :3
    ] or [join]
    sketch = _whole(_sketch(scene), users)
    here = sketch.event(name, innermost(producer.stack), "", "a gradient without a graph", "fault")
    for user in users:
        sketch.join(here, sketch.box_of[user], "fault", "plain numbers")
    return _finish(sketch, scene.call, f"sends nothing back through {name}")


def untrained(scene: Scene, leaves: Collection[int], name: str, cause: Site | None) -> Picture:
    reached = [node for node in scene.graph.nodes if node.leaf and node.leaf.identity in leaves]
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
    sketch, root = _whole(Sketch(graph, Replay())), graph.root_nodes[0]
    _mark(sketch, root, "made by an op, so not a leaf")
    sketch.join(sketch.box_of[root], sketch.event(".grad", read, "", "is None"), "event")
    return sketch.finish(f"{LEGEND} Only leaves get a .grad.")


def retained(scene: Scene, kept_bytes: int) -> Picture:
    outcome = f"keeps all {size(kept_bytes)}, and nothing uses it again"
    return _finish(_whole(_sketch(scene)), scene.call, outcome, "fault")

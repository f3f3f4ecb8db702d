"""Holds a picture against the graph that it was made from, and against its finding."""

import re
from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

from gradsan.model.graph import State
from gradsan.model.words import op_name, size
from gradsan.report.pictures.sketch import Sketch


@contextmanager
def recorded():
    """Gives the list of the sketches that are finished meanwhile. They are plain data."""
    sketches, finish = [], Sketch.finish

    def recording(sketch, caption):
        sketches.append(sketch)
        return finish(sketch, caption)

    with mock.patch.object(Sketch, "finish", recording):
        yield sketches


def check_finding(finding, sketches):
    if finding.picture is None:
        return
    sketch = next(sketch for sketch in sketches if sketch.picture == finding.picture)
    check_graph(sketch)
    boxes = finding.picture.boxes
    (fault,) = [box for box in boxes if "fault" in box.marks]
    sites = [finding.origin, finding.trigger, *(event.site for event in finding.events)]
    for box in boxes:
        # An untrained parameter has no trigger, and its picture shows any one backward call.
        if box is fault or ("event" in box.marks and finding.kind != "untrained-parameter"):
            assert box.place in {"", *map(str, sites)}, f"{box.title} is on a line that the finding does not name"
    assert any("fails" in box.marks for box in boxes) == finding.raises
    _check_alarms(finding, sketch)
    if finding.kind == "graph-leak":
        _check_leak(finding, sketch)
    else:
        _check_steps(finding)
    if finding.kind == "needless-retain":
        assert sum(box.saved_bytes for box in boxes) == finding.figures["bytes"]
        assert size(finding.figures["bytes"]) in fault.remark


def check_graph(sketch):
    """Every box, count and arrow, also inside the boxes; and the order of the replay."""
    nodes_of = {id(box): nodes for box, nodes in sketch.contents}
    pictures = [sketch.picture]
    for picture in pictures:
        members = [nodes_of.get(id(box), []) for box in picture.boxes]
        shown = [node for nodes in members for node in nodes]
        assert len(shown) == len(set(shown)), "a node is in two boxes"
        for box, nodes in zip(picture.boxes, members, strict=True):
            _check_box(box, nodes)
            if box.inside:
                pictures.append(box.inside)
                assert {node for one in box.inside.boxes for node in nodes_of.get(id(one), [])} == set(nodes)
        _check_arrows(sketch, picture, members)
        _check_replay(sketch, picture, members)


def _check_box(box, nodes):
    assert box.nodes == len(nodes)
    if not nodes:
        return
    leaves = [node for node in nodes if node.leaf]
    if counted := re.match(r"([\d,]+) (leaves|parameters)$", box.title):
        assert int(counted[1].replace(",", "")) == len(leaves)
    if "parameter" in (box.title, box.op):
        assert [node.leaf.is_parameter for node in leaves] == [True]
    if "leaf" not in box.marks:
        named = set(re.split(r", | and ", re.sub(r" and \d+ more$", "", box.op))) - {""}
        assert named <= {op_name(node.op) for node in nodes}
    assert box.place in {"", *(str(node.site) for node in nodes)}
    if box.place:
        assert box.lines == len({str(node.site) for node in nodes if node.site and not node.leaf})
    for mark, state in (("freed", State.FREED), ("modified", State.MODIFIED)):
        assert mark not in box.marks or any(node.has(state) for node in nodes)


def _check_arrows(sketch, picture, members):
    index = {node: i for i, nodes in enumerate(members) for node in nodes}
    edges, needed, from_outside = set(), set(), set()
    for node, head in index.items():
        for source in sketch.graph.inputs_of(node):
            is_weight = source in sketch.folder.weights
            if source not in index:
                if not is_weight:
                    from_outside.add(head)
            elif index[source] != head:
                edges.add((index[source], head))
                if not is_weight:
                    needed.add((index[source], head))
    drawn = {(arrow.tail, arrow.head) for arrow in picture.arrows if members[arrow.tail] and members[arrow.head]}
    assert drawn <= edges, "an arrow stands for no edge"
    assert needed <= drawn, "an edge has no arrow"
    if picture is not sketch.picture:
        assert {arrow.head for arrow in picture.arrows if "input" in picture.boxes[arrow.tail].marks} == from_outside


def _check_replay(sketch, picture, members):
    replayed = sorted((box for box in picture.boxes if box.order is not None), key=lambda box: box.order)
    assert not any("fails" in box.marks for box in replayed[:-1]), "the replay runs on past a failure"
    ran = {*sketch.replay.runs, sketch.replay.failing}
    for box, nodes in zip(picture.boxes, members, strict=True):
        assert box.order is None or not ran.isdisjoint(nodes)


def _check_alarms(finding, sketch):
    boxes = finding.picture.boxes
    overwritten = [box for box in boxes if "modified" in box.marks or "overwritten" in " ".join(box.saves)]
    assert overwritten == [box for box in boxes if "fault" in box.marks and finding.kind == "modified-in-place"]
    is_second_pass = finding.raises and finding.kind in ("carried-state", "computed-once", "shared-graph")
    assert any("freed" in box.marks for box in boxes) == is_second_pass
    if not finding.raises:
        return
    replayed = [box for box in boxes if box.order is not None]
    if replayed:
        assert "fails" in max(replayed, key=lambda box: box.order).marks, "the replay does not end at the failure"
    spoiled = [node for node in sketch.replay.runs if node in sketch.invalid]
    assert not spoiled, "the replay runs a node that cannot run"


def _numbers(band):
    """The steps or rounds that a band stands for."""
    ends = [int(number) for number in re.findall(r"\d+", band)]
    return range(ends[0], ends[-1] + 1) if ends else range(0)


def _check_steps(finding):
    told = [event.step for event in finding.events if event.step]
    for box in finding.picture.boxes:
        steps = _numbers(box.band)
        assert not steps or steps[-1] <= max(told), "a step that the finding never saw"
        if steps and (box.nodes == 0 or "fault" in box.marks):
            assert any(event.step in steps for event in finding.events if str(event.site) == box.place)


def _check_leak(finding, sketch):
    holder, *boxes = finding.picture.boxes
    rounds = finding.figures["steps"]
    assert holder.title in [*finding.names[:1], "its holder"]
    assert f"Over {rounds:,} {finding.growth_unit}s" in finding.why
    assert sum(1 if box.title == "its graph" else int(box.title.split()[0].replace(",", "")) for box in boxes) == rounds
    assert all(box.band.startswith(finding.growth_unit) for box in boxes)
    bands = [_numbers(box.band) for box in boxes]
    assert all(earlier[-1] < later[0] for earlier, later in pairwise(bands))
    total = sum(not node.leaf for node in sketch.graph.nodes)
    assert sum(box.nodes for box in boxes) == total
    assert (finding.growth[0], finding.growth[-1]) == ((bands[0][0], boxes[0].nodes), (bands[-1][-1], total))
    assert bands[-1][-1] <= max(rounds, *(node.step or 0 for node in sketch.graph.nodes), finding.step or 0)
    held = {sketch.box_of[root] for root in sketch.graph.root_nodes}
    assert {arrow.tail for arrow in finding.picture.arrows if arrow.head == 0} == held

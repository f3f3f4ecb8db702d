"""Turns groups of nodes into boxes, and the graph's edges between them into arrows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from gradsan.model import plan
from gradsan.model.graph import VIEW_OPS, Graph, Node, State, common_module, describe_save, op_of
from gradsan.model.picture import Arrow, Box, Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site
from gradsan.model.words import count, dimensions, listing, op_name
from gradsan.report.pictures.folding import NodeFolder
from gradsan.report.pictures.groups import Group
from gradsan.source import naming
from gradsan.source.excerpts import excerpt

_MOST_SAVES = 12
_MOST_INPUTS = 4
_MOST_SAVES_OF_A_NODE = 6
_ROOM_IN_A_FINDING = 200
_NODES_FOR_EACH_BOX = 100
"""A box with more nodes than this, for each box there is room for, is too slow to unfold."""


def variable_of(node: Node) -> str | None:
    if held := node.holders or node.earlier_holders:
        return str(held[0])
    if node.leaf:
        return None
    return next(iter(naming.assigned_names(node.stack)), None)


def leaves_among(nodes: Iterable[Node], identities: Collection[int]) -> list[Node]:
    return [node for node in nodes if node.leaf and node.leaf.identity in identities]


@dataclass
class Replay:
    """The backward pass that a picture steps through."""

    runs: list[Node] = field(default_factory=list)
    """In order, without the node that fails."""
    failing: Node | None = None
    frees: bool = True

    @classmethod
    def of(cls, scene: Scene, failing: Node | None = None) -> "Replay":
        runs = plan.order(scene.graph, scene.inputs, accumulates=scene.call.accumulates)
        if failing is not None and failing in runs:
            runs = runs[: runs.index(failing)]
        return cls(runs, failing, frees=not scene.call.retains)


class Sketch:
    """A picture in the making. A band is a frame around boxes, such as those of one step."""

    def __init__(
        self, graph: Graph, replay: Replay, band: Callable[[Node], str] = lambda node: ""
    ) -> None:
        self.graph = graph
        self.replay = replay
        self.band = band
        self.folder = NodeFolder(graph)
        self.marks: defaultdict[Node, list[str]] = defaultdict(list)
        self.invalid: Collection[Node] = ()
        """The nodes whose freed or overwritten saves the picture is about.

        A snapshot has others: the call itself frees what it runs, and an optimizer's step
        overwrites every weight.
        """
        self.leaf_names: Mapping[int, str] = {}
        self.room = _ROOM_IN_A_FINDING
        """How many more boxes may be made inside other boxes."""
        self.picture = Picture()
        self.box_of: dict[Node, int] = {}
        self.contents: list[tuple[Box, list[Node]]] = []
        """Each box with its nodes, the outer ones first."""
        self._order = {node: i for i, node in enumerate(replay.runs)}

    def add(self, group: Group) -> Box:
        self.box_of.update(dict.fromkeys(group.nodes, len(self.picture.boxes)))
        box = self._box(group)
        self.picture.boxes.append(box)
        return box

    def event(self, title: str, site: Site | None, band: str, remark: str, *marks: str) -> int:
        place = str(site) if site else ""
        box = Box(
            title, "", "", place, excerpt(site), band, 0, marks=["event", *marks], remark=remark
        )
        self.picture.boxes.append(box)
        return len(self.picture.boxes) - 1

    def join(self, tail: int, head: int, style: str, label: str = "") -> None:
        """Adds an arrow to or from an event. Those between nodes come from the graph."""
        self.picture.arrows.append(Arrow(tail, head, style, label))

    def emphasize(self, source: Node, user: Node, style: str, label: str = "") -> None:
        """Gives the arrow of an edge its look. The first one that is asked for stays."""
        tail = self.box_of[source]
        head = self.box_of[user]
        if tail != head and (tail, head) not in self._drawn():
            self.join(tail, head, style, label)

    def _drawn(self) -> set[tuple[int, int]]:
        return {(arrow.tail, arrow.head) for arrow in self.picture.arrows}

    def finish(self, caption: str) -> Picture:
        drawn = self._drawn()
        for arrow in self._arrows(self.box_of):
            if (arrow.tail, arrow.head) not in drawn:
                self.picture.arrows.append(arrow)
        self.picture.caption = caption
        outermost = len(self.contents)
        # Unfolding a box appends its inner boxes to the list, so the outer ones are served first.
        for position, (box, nodes) in enumerate(self.contents):
            if position >= outermost and self.room <= 0:
                break
            if 1 < len(nodes) <= _NODES_FOR_EACH_BOX * max(self.room, _ROOM_IN_A_FINDING):
                box.inside = self._inside(box, nodes)
        return self.picture

    def _inside(self, box: Box, nodes: list[Node]) -> Picture:
        groups = self.folder.unfold(nodes)
        self.room -= len(groups)
        box_of: dict[Node, int] = {}
        for index, group in enumerate(groups):
            box_of.update(dict.fromkeys(group.nodes, index))
        boxes = list(map(self._box, groups))
        picture = Picture(boxes, self._arrows(box_of), f"Inside {box.title}.")
        self._add_inputs(picture, box_of)
        return picture

    def _add_inputs(self, picture: Picture, box_of: dict[Node, int]) -> None:
        """Adds what comes in from outside, without which a residual block looks like a chain."""
        users: dict[Node, set[int]] = {}
        for node, head in box_of.items():
            for source in self.graph.inputs_of(node):
                if source not in box_of and source not in self.folder.weights:
                    users.setdefault(source, set()).add(head)
        inputs = []
        if len(users) > _MOST_INPUTS:
            inputs.append((Box(f"{len(users):,} inputs"), set[int]().union(*users.values())))
        else:
            for source, heads in users.items():
                maker = ".".join(source.module or ()) or self._name(source) or self._ops([source])
                inputs.append((Box("input", f"from {maker}", _shape(source)), heads))
        for box, heads in inputs:
            box.nodes = 0
            box.marks = ["input"]
            picture.arrows += [Arrow(len(picture.boxes), head) for head in sorted(heads)]
            picture.boxes.append(box)

    def _arrows(self, box_of: dict[Node, int]) -> list[Arrow]:
        weights = self.folder.weights
        with_ops = {index for node, index in box_of.items() if node not in weights}
        pairs = set()
        for node, head in box_of.items():
            for source in self.graph.inputs_of(node):
                tail = box_of.get(source, head)
                if tail == head:
                    continue
                # A weight that is folded into its first user must not make its later users seem
                # to depend on that one.
                if source not in weights or tail not in with_ops:
                    pairs.add((tail, head))
        return [Arrow(tail, head) for tail, head in sorted(pairs)]

    def _box(self, group: Group) -> Box:
        nodes = group.nodes
        leaves = [node for node in nodes if node.leaf]
        ops = [node for node in nodes if not node.leaf]
        if leaves and self.folder.weights.issuperset(ops):
            box = self._box_of_leaves(leaves)
        else:
            box = self._box_of_ops(nodes)
        if group.title:
            box.op = box.op or box.title
            box.title = group.title
        box.nodes = len(nodes)
        box.saved_bytes = self.folder.size(nodes)
        if ops:
            box.module = ".".join(common_module({node.module or () for node in ops}))
        saving = [node for node in nodes if node.saves]
        box.saves = [f"{op_name(node.op)}: {self._saves(node)}" for node in saving[:_MOST_SAVES]]
        if len(saving) > _MOST_SAVES:
            box.saves.append(f"and those of {count(len(saving) - _MOST_SAVES, 'more node')}")
        box.marks = list(dict.fromkeys(box.marks + self._marks(nodes, saving)))
        box.order = self._place_in_pass(nodes)
        self.contents.append((box, nodes))
        return box

    def _box_of_leaves(self, leaves: list[Node]) -> Box:
        """Views and casts of parameters may be in the box too."""
        name = self._name(leaves[0])
        if len(leaves) == 1:
            title, kind = _headings(name, self._ops(leaves))
            return Box(title, kind, _shape(leaves[0]), marks=["leaf"])
        if self.folder.weights.issuperset(leaves):
            title = count(len(leaves), "parameter")
        else:
            title = count(len(leaves), "leaf", "leaves")
        return Box(title, f"such as {name}" if name else "", marks=["leaf"])

    def _box_of_ops(self, nodes: list[Node]) -> Box:
        last = nodes[-1]
        # Of the nodes that one call makes, only the last has the name of its result.
        is_inner = any(user.stack == last.stack for user in self.graph.consumers_of(last))
        name = None
        if last.holders or not is_inner:
            name = self._name(last)
        title, ops = _headings(name, self._ops(nodes))
        site = last.site
        box = Box(title, ops, _shape(last), str(site or ""), excerpt(site), self.band(last))
        lines = {node.stack[0][:2] for node in nodes if node.stack and not node.leaf}
        box.lines = max(len(lines), 1)
        return box

    def _name(self, node: Node) -> str | None:
        if node.leaf and node.leaf.identity in self.leaf_names:
            return self.leaf_names[node.leaf.identity]
        return variable_of(node)

    def _ops(self, nodes: list[Node]) -> str:
        ops: Counter[str] = Counter()
        for name, number in Counter([node.name for node in nodes if not node.leaf]).items():
            ops[op_name(op_of(name))] += number
        if not ops:
            return "parameter" if nodes[0] in self.folder.weights else "leaf"
        return listing([op for op, _ in ops.most_common() if op not in VIEW_OPS] or ops)

    def _marks(self, nodes: list[Node], saving: list[Node]) -> list[str]:
        invalid = [node for node in saving if node in self.invalid]
        marks = []
        if any(node.has(State.FREED) for node in invalid):
            marks.append("freed")
        if any(node.has(State.MODIFIED) for node in invalid):
            marks.append("modified")
        if self.replay.frees and not self._order.keys().isdisjoint(saving):
            marks.append("frees")
        if self.replay.failing in nodes:
            marks.append("fails")
        for node in nodes:
            marks += self.marks.get(node, ())
        return marks

    def _place_in_pass(self, nodes: list[Node]) -> int | None:
        """A box starts with its first node, but one that fails is the last of all."""
        if self.replay.failing in nodes:
            return len(self.replay.runs)
        computing = [node for node in nodes if node not in self.folder.weights] or nodes
        return min((self._order[node] for node in computing if node in self._order), default=None)

    def _saves(self, node: Node) -> str:
        words = []
        for save in node.saves[:_MOST_SAVES_OF_A_NODE]:
            if node in self.invalid or save.state in (State.LIVE, State.PACKED):
                words.append(describe_save(save))
            elif save.state is State.FREED or save.shape is None:
                words.append(save.name)
            else:
                words.append(describe_save(replace(save, state=State.LIVE)))
        return ", ".join(words)


def _headings(name: str | None, description: str) -> tuple[str, str]:
    """A box's title and subtitle. Without a name, the description moves up."""
    if name:
        return name, description
    return description, ""


def _shape(node: Node) -> str:
    return "" if node.shape is None else dimensions(node.shape)

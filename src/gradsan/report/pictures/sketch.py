"""Turns groups of nodes into boxes, and the graph's edges between them into arrows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from gradsan.model import plan
from gradsan.model.graph import VIEW_OPS, Graph, Node, State, common_module, describe_save, op_of
from gradsan.model.picture import Arrow, Box, Picture
from gradsan.model.scene import Scene
from gradsan.model.site import Site
from gradsan.model.words import count, dimensions, listing, op_name
from gradsan.report.pictures.folding import Folder
from gradsan.report.pictures.groups import Group
from gradsan.source import files, naming

_MOST_SAVES = 12
_MOST_INPUTS = 4
_ROOM_IN_A_FINDING, _NODES_FOR_EACH_BOX = 200, 100


def variable_of(node: Node) -> str | None:
    if held := node.holders or node.earlier_holders:
        return str(held[0])
    return None if node.leaf else next(iter(naming.assigned_names(node.stack)), None)


def _source(site: Site | None) -> str:
    return files.line_at(site).strip()[:200]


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
    def __init__(
        self, graph: Graph, replay: Replay, band: Callable[[Node], str] = lambda node: ""
    ) -> None:
        self.graph, self.replay, self.band = graph, replay, band
        self.folder = Folder(graph)
        self.marks: defaultdict[Node, list[str]] = defaultdict(list)
        self.spoiled: Collection[Node] = ()
        """The nodes whose freed or overwritten saves the picture is about.

        A snapshot has others: the call itself frees what it runs, and an optimizer's step overwrites every weight.
        """
        self.leaf_names: Mapping[int, str] = {}
        self.room = _ROOM_IN_A_FINDING
        """For boxes inside boxes."""
        self.picture = Picture()
        self.box_of: dict[Node, int] = {}
        self.contents: list[tuple[Box, list[Node]]] = []
        """Each box with its nodes, the outer ones first."""
        self._order = {node: i for i, node in enumerate(replay.runs)}

    def add(self, group: Group) -> Box:
        self.box_of.update(dict.fromkeys(group.nodes, len(self.picture.boxes)))
        self.picture.boxes.append(box := self._box(group))
        return box

    def event(self, title: str, site: Site | None, band: str, remark: str, *marks: str) -> int:
        place = str(site) if site else ""
        box = Box(
            title, "", "", place, _source(site), band, 0, marks=["event", *marks], remark=remark
        )
        self.picture.boxes.append(box)
        return len(self.picture.boxes) - 1

    def join(self, tail: int, head: int, style: str, label: str = "") -> None:
        """For an arrow to or from an event. Those between nodes come from the graph; see `emphasize`."""
        self.picture.arrows.append(Arrow(tail, head, style, label))

    def emphasize(self, source: Node, user: Node, style: str, label: str = "") -> None:
        """Gives the arrow of an edge its look. The first one that is asked for stays."""
        ends = self.box_of[source], self.box_of[user]
        if ends[0] != ends[1] and all(
            ends != (arrow.tail, arrow.head) for arrow in self.picture.arrows
        ):
            self.join(*ends, style, label)

    def finish(self, caption: str) -> Picture:
        drawn = {(arrow.tail, arrow.head) for arrow in self.picture.arrows}
        self.picture.arrows += [
            arrow for arrow in self._arrows(self.box_of) if (arrow.tail, arrow.head) not in drawn
        ]
        self.picture.caption = caption
        outermost = len(self.contents)
        for i, (box, nodes) in enumerate(
            self.contents
        ):  # it grows, so the outer boxes are served first
            if i >= outermost and self.room <= 0:
                break
            # A finding must not wait for a very large picture.
            if 1 < len(nodes) <= _NODES_FOR_EACH_BOX * max(self.room, _ROOM_IN_A_FINDING):
                box.inside = self._inside(box, nodes)
        return self.picture

    def _inside(self, box: Box, nodes: list[Node]) -> Picture:
        groups = self.folder.unfold(nodes)
        self.room -= len(groups)
        numbers = {node: i for i, group in enumerate(groups) for node in group.nodes}
        picture = Picture(
            list(map(self._box, groups)), self._arrows(numbers), f"Inside {box.title}."
        )
        self._add_inputs(picture, numbers)
        return picture

    def _add_inputs(self, picture: Picture, numbers: dict[Node, int]) -> None:
        """What comes in from outside. A skip connection starts there, so without them a block looks like a chain."""
        users: dict[Node, set[int]] = {}
        for node, head in numbers.items():
            for source in self.graph.inputs_of(node):
                if source not in numbers and source not in self.folder.weights:
                    users.setdefault(source, set()).add(head)
        inputs = []
        if len(users) > _MOST_INPUTS:
            inputs.append((Box(f"{len(users):,} inputs"), set[int]().union(*users.values())))
        else:
            for source, heads in users.items():
                maker = ".".join(source.module or ()) or self._name(source) or self._ops([source])
                inputs.append((Box("input", f"from {maker}", _shape(source)), heads))
        for box, heads in inputs:
            box.nodes, box.marks = 0, ["input"]
            picture.arrows += [Arrow(len(picture.boxes), head) for head in sorted(heads)]
            picture.boxes.append(box)

    def _arrows(self, numbers: dict[Node, int]) -> list[Arrow]:
        # A weight that is folded into its first user must not make later users seem to depend on that one.
        weights = self.folder.weights
        with_ops = {i for node, i in numbers.items() if node not in weights}
        tails = {node: i for node, i in numbers.items() if not (node in weights and i in with_ops)}
        pairs = {
            (tail, head)
            for node, head in numbers.items()
            for source in self.graph.inputs_of(node)
            if (tail := tails.get(source, head)) != head
        }
        return [Arrow(tail, head) for tail, head in sorted(pairs)]

    def _box(self, group: Group) -> Box:
        nodes = group.nodes
        leaves = [node for node in nodes if node.leaf]
        if leaves and all(node.leaf or node in self.folder.weights for node in nodes):
            box = self._box_of_leaves(leaves)
        else:
            box = self._box_of_ops(nodes)
        if group.title:
            box.op = box.op or box.title
            box.title = group.title
        box.nodes, box.saved_bytes = len(nodes), self.folder.size(nodes)
        box.module = ".".join(
            common_module({node.module or () for node in nodes if not node.leaf} or [()])
        )
        saving = [node for node in nodes if node.saves]
        box.saves = [f"{op_name(node.op)}: {self._saves(node)}" for node in saving[:_MOST_SAVES]]
        if len(saving) > _MOST_SAVES:
            box.saves.append(f"and those of {count(len(saving) - _MOST_SAVES, 'more node')}")
        box.marks = list(dict.fromkeys(box.marks + self._marks(nodes, saving)))
        box.order = self._place_in_pass(nodes)
        self.contents.append((box, nodes))
        return box

    def _box_of_leaves(self, leaves: list[Node]) -> Box:
        """Views and casts of parameters may be in it too."""
        name, kind = self._name(leaves[0]), self._ops(leaves[:1])
        if len(leaves) == 1:
            return Box(name or kind, kind if name else "", _shape(leaves[0]), marks=["leaf"])
        if self.folder.weights.issuperset(leaves):
            title = count(len(leaves), "parameter")
        else:
            title = count(len(leaves), "leaf", "leaves")
        return Box(title, f"such as {name}" if name else "", marks=["leaf"])

    def _box_of_ops(self, nodes: list[Node]) -> Box:
        last, ops = nodes[-1], self._ops(nodes)
        # Of the nodes that one call makes, only the last has the name of its result.
        is_inner = not last.holders and any(
            user.stack == last.stack for user in self.graph.consumers_of(last)
        )
        name = None if is_inner else self._name(last)
        site = last.site
        box = Box(
            name or ops,
            ops if name else "",
            _shape(last),
            str(site or ""),
            _source(site),
            self.band(last),
        )
        box.lines = max(
            len({node.stack[0][:2] for node in nodes if node.stack and not node.leaf}), 1
        )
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
        spoiled = [node for node in saving if node in self.spoiled]
        found = {
            "freed": any(node.has(State.FREED) for node in spoiled),
            "modified": any(node.has(State.MODIFIED) for node in spoiled),
            "frees": self.replay.frees and any(node in self._order for node in saving),
            "fails": self.replay.failing in nodes,
        }
        marks = [mark for mark, applies in found.items() if applies]
        return marks + [mark for node in nodes for mark in self.marks.get(node, ())]

    def _place_in_pass(self, nodes: list[Node]) -> int | None:
        """A box starts with its first node, but one that fails is the last of all."""
        if self.replay.failing in nodes:
            return len(self.replay.runs)
        computing = [node for node in nodes if node not in self.folder.weights] or nodes
        return min((self._order[node] for node in computing if node in self._order), default=None)

    def _saves(self, node: Node) -> str:
        words = []
        for save in node.saves[:6]:
            if node in self.spoiled or save.state in (State.LIVE, State.PACKED):
                words.append(describe_save(save))
            elif save.state is State.FREED or save.shape is None:
                words.append(save.name)
            else:
                words.append(describe_save(replace(save, state=State.LIVE)))
        return ", ".join(words)


def _shape(node: Node) -> str:
    return "" if node.shape is None else dimensions(node.shape)

"""Deciding which nodes share a box, and what a box unfolds into."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

from gradsan.model.graph import Graph, ModulePath, Node, charges, common_module, weights
from gradsan.report.pictures.groups import Group, by_line, joined, repeats, squeezed

_MOST_BOXES, _MOST_INSIDE = 22, 32
_ALIKE = 1.5
"""Layers whose saved bytes differ by more than this factor are shown apart."""


def _path(node: Node) -> ModulePath:
    return node.module or ()


def _runs(nodes: Sequence[Node], depth: int) -> list[Group]:
    """The calls of the modules at a depth. What the module around them computes itself lies in between."""
    found = [(key, list(run)) for key, run in groupby(nodes, lambda node: _path(node)[: depth + 1])]
    return [
        Group(run, ".".join(key) + " (own ops)" * (0 < len(key) <= depth), "modules")
        for key, run in found
    ]


def _parts(nodes: Sequence[Node], part: Callable[[Node], Hashable]) -> dict[Hashable, list[Node]]:
    parts: dict[Hashable, list[Node]] = {}
    for node in nodes:
        parts.setdefault(part(node), []).append(node)
    return parts


class Folder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.weights = graph, weights(graph)
        self._bytes = {
            node: sum(save.bytes for save in saves) for node, saves in charges(graph.nodes).items()
        }

    def size(self, nodes: Sequence[Node]) -> int:
        """The saved bytes that these nodes answer for."""
        return sum(self._bytes.get(node, 0) for node in nodes)

    def fold(
        self, nodes: Sequence[Node], part: Callable[[Node], Hashable], room: int = _MOST_BOXES
    ) -> list[Group]:
        """Nodes of different parts are never folded together."""
        ops, attached = self._without_weights(nodes)
        parts = _parts(ops, part)
        singles = sum(len(members) == 1 for members in parts.values())
        most = max((room - singles) // max(len(parts) - singles, 1), 2)
        result = []
        for members in parts.values():
            if any(map(_path, members)) and (len(members) > 1 or not members[0].holders):
                groups = self._by_module(members, most)
            else:
                groups = (
                    by_line(members) if len(members) > most else [Group([node]) for node in members]
                )
            result += squeezed(repeats(groups, self.size) if len(groups) > most else groups, most)
        return _with_weights(result, attached)

    def gather(self, nodes: Sequence[Node], part: Callable[[Node], Hashable]) -> list[Group]:
        """One group for each part."""
        ops, attached = self._without_weights(nodes)
        return _with_weights(list(map(Group, _parts(ops, part).values())), attached)

    def unfold(self, nodes: Sequence[Node]) -> list[Group]:
        """At least two groups, so that unfolding again and again ends at single nodes."""
        ops, attached = self._without_weights(nodes)
        if len(paths := set(map(_path, ops))) > 1:
            groups = _runs(ops, len(common_module(paths)))
        elif len(nodes) <= _MOST_INSIDE or len(ops) < 2:
            return squeezed([Group([node]) for node in nodes], _MOST_INSIDE)
        elif len(groups := by_line(ops)) < 2:
            groups = [Group([node]) for node in ops]
        return _with_weights(squeezed(groups, _MOST_INSIDE), attached)

    def _without_weights(self, nodes: Sequence[Node]) -> tuple[list[Node], dict[Node, list[Node]]]:
        """The others in forward order; and each parameter, or view of one, under the first op that takes it."""
        ordered = sorted(nodes, key=lambda node: -1 if node.leaf else node.sequence)
        homes: dict[Node, Node] = {}
        attached: dict[Node, list[Node]] = {}
        for node in reversed(ordered):
            users = [homes[user] for user in self.graph.consumers_of(node) if user in homes] * (
                node in self.weights
            )
            homes[node] = home = min(users, key=lambda user: user.sequence, default=node)
            if home is not node:
                attached.setdefault(home, []).insert(0, node)
        return [node for node in ordered if homes[node] is node], attached

    def _by_module(self, nodes: list[Node], most: int) -> list[Group]:
        """Opens modules from the top while there is room, the largest first."""
        parts = self._split(nodes, 0)
        while deeper := [
            (depth, -self.size(group.nodes), i)
            for i, (group, depth) in enumerate(parts)
            if depth
            and len(parts) <= most
            and any(len(_path(node)) > depth for node in group.nodes)
        ]:
            depth, _, i = min(deeper)
            opened = self._split(parts[i][0].nodes, depth)
            is_nearly_all = len(parts) < most // 4
            parts[i : i + 1] = (
                opened
                if len(parts) + len(opened) <= most + 1 or is_nearly_all
                else [(parts[i][0], 0)]
            )
        return [
            one for group, _ in parts for one in ([group] if group.title else by_line(group.nodes))
        ]

    def _split(self, nodes: list[Node], depth: int) -> list[tuple[Group, int]]:
        """Each part, with the depth at which it can be opened further, or 0."""
        series: list[list[Group]] = []
        for run in _runs(nodes, depth):
            if series and self._are_alike(series[-1][0], run):
                series[-1].append(run)
            else:
                series.append([run])
        parts = []
        for first, *others in series:
            parts += [(group, depth + 1) for group in [first, *others * (len(others) < 2)]]
            if len(others) > 1:
                rest = joined(others, "repeated layers")
                rest.title += f" ({len(others)} alike)"
                parts.append((rest, 0))
        return parts

    def _are_alike(self, first: Group, other: Group) -> bool:
        if not (first.title and other.title):
            return False
        small, large = sorted([self.size(first.nodes), self.size(other.nodes)])
        return large <= small * _ALIKE and self._outline(first) == self._outline(other)

    def _outline(self, group: Group) -> list[str]:
        """Its ops that take weights, if any. A first layer has fewer of the others, since its input has no graph."""
        with_weights = [
            node.op
            for node in group.nodes
            if not self.weights.isdisjoint(self.graph.inputs_of(node))
        ]
        return with_weights or [node.op for node in group.nodes]


def _with_weights(groups: list[Group], attached: dict[Node, list[Node]]) -> list[Group]:
    for group in groups:
        group.nodes = [
            weight for node in group.nodes for weight in attached.get(node, ())
        ] + group.nodes
    return groups

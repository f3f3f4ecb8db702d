"""Deciding which nodes share a box, and what a box unfolds into."""

from collections.abc import Callable, Hashable, Sequence
from itertools import groupby
from typing import NamedTuple

from gradsan.model.graph import Graph, ModulePath, Node, charges, common_module, weights
from gradsan.report.pictures.groups import Group, by_line, joined, repeats, singly, squeezed

_MOST_BOXES = 22
_MOST_INSIDE = 32
_ALIKE = 1.5
"""Layers whose saved bytes differ by more than this factor are shown apart."""


class _ModuleCall(NamedTuple):
    group: Group
    depth: int
    """The depth of modules at which it can be opened further, or 0 if it stays closed."""


def _path(node: Node) -> ModulePath:
    return node.module or ()


def _runs(nodes: Sequence[Node], depth: int) -> list[Group]:
    """The calls of the modules at a depth, with the ops of the module around them in between."""
    groups = []
    for path, run in groupby(nodes, lambda node: _path(node)[: depth + 1]):
        title = ".".join(path)
        if 0 < len(path) <= depth:
            title += " (own ops)"
        groups.append(Group(list(run), title, "modules"))
    return groups


def _parts(nodes: Sequence[Node], part: Callable[[Node], Hashable]) -> dict[Hashable, list[Node]]:
    parts: dict[Hashable, list[Node]] = {}
    for node in nodes:
        parts.setdefault(part(node), []).append(node)
    return parts


class NodeFolder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.weights = weights(graph)
        self._bytes: dict[Node, int] = {}
        for node, saves in charges(graph.nodes).items():
            self._bytes[node] = sum(save.bytes for save in saves)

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
            is_one_variable = len(members) == 1 and bool(members[0].holders)
            if any(map(_path, members)) and not is_one_variable:
                groups = self._by_module(members, most)
            elif len(members) > most:
                groups = by_line(members)
            else:
                groups = singly(members)
            if len(groups) > most:
                groups = repeats(groups, self.size)
            result += squeezed(groups, most)
        return _with_weights(result, attached)

    def gather(self, nodes: Sequence[Node], part: Callable[[Node], Hashable]) -> list[Group]:
        """One group for each part."""
        ops, attached = self._without_weights(nodes)
        return _with_weights(list(map(Group, _parts(ops, part).values())), attached)

    def unfold(self, nodes: Sequence[Node]) -> list[Group]:
        """At least two groups, so that unfolding again and again ends at single nodes."""
        ops, attached = self._without_weights(nodes)
        paths = set(map(_path, ops))
        if len(paths) > 1:
            groups = _runs(ops, len(common_module(paths)))
        elif len(nodes) <= _MOST_INSIDE or len(ops) < 2:
            return squeezed(singly(nodes), _MOST_INSIDE)
        else:
            groups = by_line(ops)
            if len(groups) < 2:
                groups = singly(ops)
        return _with_weights(squeezed(groups, _MOST_INSIDE), attached)

    def _without_weights(self, nodes: Sequence[Node]) -> tuple[list[Node], dict[Node, list[Node]]]:
        """Attaches each parameter, or view of one, to the first op that takes it.

        Gives the other nodes in forward order, and the weights that are attached to each.
        """
        ordered = sorted(nodes, key=lambda node: -1 if node.leaf else node.sequence)
        hosts: dict[Node, Node] = {}
        attached: dict[Node, list[Node]] = {}
        for node in reversed(ordered):
            host = node
            if node in self.weights:
                users = [hosts[user] for user in self.graph.consumers_of(node) if user in hosts]
                host = min(users, key=lambda user: user.sequence, default=node)
            hosts[node] = host
            if host is not node:
                attached.setdefault(host, []).insert(0, node)
        return [node for node in ordered if hosts[node] is node], attached

    def _by_module(self, nodes: list[Node], most: int) -> list[Group]:
        """Opens modules from the top while there is room, the largest first."""
        calls = self._split(nodes, 0)
        while len(calls) <= most:
            position = self._next_to_open(calls)
            if position is None:
                break
            group, depth = calls[position]
            opened = self._split(group.nodes, depth)
            is_nearly_all = len(calls) < most // 4
            if len(calls) + len(opened) <= most + 1 or is_nearly_all:
                calls[position : position + 1] = opened
            else:
                calls[position] = _ModuleCall(group, 0)
        groups = []
        for group, _ in calls:
            if group.title:
                groups.append(group)
            else:
                groups += by_line(group.nodes)
        return groups

    def _next_to_open(self, calls: list[_ModuleCall]) -> int | None:
        candidates = []
        for position, (group, depth) in enumerate(calls):
            if depth and any(len(_path(node)) > depth for node in group.nodes):
                candidates.append((depth, -self.size(group.nodes), position))
        if not candidates:
            return None
        _, _, position = min(candidates)
        return position

    def _split(self, nodes: list[Node], depth: int) -> list[_ModuleCall]:
        """The calls at a depth. Of three or more that are alike, all but the first are joined."""
        series: list[list[Group]] = []
        for run in _runs(nodes, depth):
            if series and self._are_alike(series[-1][0], run):
                series[-1].append(run)
            else:
                series.append([run])
        calls = []
        for first, *others in series:
            calls.append(_ModuleCall(first, depth + 1))
            if len(others) == 1:
                calls.append(_ModuleCall(others[0], depth + 1))
            elif others:
                rest = joined(others, "repeated layers")
                rest.title += f" ({len(others)} alike)"
                calls.append(_ModuleCall(rest, 0))
        return calls

    def _are_alike(self, first: Group, other: Group) -> bool:
        if not (first.title and other.title):
            return False
        small, large = sorted([self.size(first.nodes), self.size(other.nodes)])
        return large <= small * _ALIKE and self._outline(first) == self._outline(other)

    def _outline(self, group: Group) -> list[str]:
        """A group's ops that take weights, or all its ops if none does.

        A first layer has fewer of the other ops, since its input has no graph.
        """
        with_weights = []
        for node in group.nodes:
            if not self.weights.isdisjoint(self.graph.inputs_of(node)):
                with_weights.append(node)
        return [node.op for node in with_weights or group.nodes]


def _with_weights(groups: list[Group], attached: dict[Node, list[Node]]) -> list[Group]:
    for group in groups:
        group_weights = []
        for node in group.nodes:
            group_weights += attached.get(node, [])
        group.nodes = group_weights + group.nodes
    return groups

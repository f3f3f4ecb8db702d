"""Groups of nodes. Each is a stretch of the forward pass, so the arrows between groups never form a cycle."""

from bisect import bisect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby

from gradsan.model.graph import Node

_LONGEST_PERIOD, _MOST_PERIODS = 2000, 40


@dataclass
class Group:
    nodes: list[Node]
    """In the order of the forward pass."""
    title: str = ""
    reason: str = ""
    """What kind of thing was folded, for the caption."""


def by_line(nodes: Sequence[Node]) -> list[Group]:
    def line(node: Node) -> Hashable:
        return node.stack[0][:2] if node.stack and not node.leaf else node

    runs = [list(run) for _, run in groupby(nodes, line)]
    return [Group(run, reason="the ops of one line" * (len(run) > 1)) for run in runs]


def repeats(groups: list[Group], size: Callable[[list[Node]], int]) -> list[Group]:
    """Where a stretch comes again and again, the first stays and the others fold."""
    numbers: dict[Hashable, int] = {}
    marks = (
        (g.nodes[-1].name, g.nodes[-1].site, g.title, size(g.nodes).bit_length() // 2)
        for g in groups
    )
    signs = [numbers.setdefault(mark, len(numbers)) for mark in marks]
    places: dict[int, list[int]] = {}
    for i, sign in enumerate(signs):
        places.setdefault(sign, []).append(i)
    result, i = [], 0
    while i < len(groups):
        after = bisect(places[signs[i]], i)
        periods = [
            j - i
            for j in places[signs[i]][after : after + _MOST_PERIODS]
            if j - i <= _LONGEST_PERIOD
        ]
        period, times = _longest(signs, i, periods)
        result += groups[i : i + period]
        if times > 1:
            folded = [
                node for group in groups[i + period : i + period * times] for node in group.nodes
            ]
            result.append(Group(folded, f"{times - 1:,} more rounds of the same", "repeats"))
        i += period * times
    return result


def _longest(signs: list[int], start: int, periods: list[int]) -> tuple[int, int]:
    best = (1, 1)
    for period in periods:
        if start + 3 * period > len(signs):
            break
        if (
            not signs[start + 1]
            == signs[start + 1 + period]
            == signs[min(start + 1 + 2 * period, len(signs) - 1)]
        ):
            continue
        is_multiple = best[1] > 1 and period % best[0] == 0 and period < best[0] * best[1]
        if (
            is_multiple
            or signs[start : start + 8][:period]
            != signs[start + period : start + period + 8][:period]
        ):
            continue
        pattern, times = signs[start : start + period], 1
        while signs[start + period * times : start + period * (times + 1)] == pattern:
            times += 1
        if times > 2 and period * times > max(best[0] * best[1], 4):
            best = (period, times)
    return best


def squeezed(groups: list[Group], most: int) -> list[Group]:
    """Joins neighbours until there is room. Those with a title of their own stay if they can."""
    if len(groups) <= most:
        return groups
    runs = [(titled, list(run)) for titled, run in groupby(groups, lambda group: bool(group.title))]
    kept = sum(len(run) for titled, run in runs if titled)
    if kept + len(runs) > most:
        runs, kept = [(False, groups)], 0
    size = -(-(len(groups) - kept) // max(most - kept - len(runs) + 1, 1))
    chunks = [
        run[i : i + step]
        for titled, run in runs
        for step in [1 if titled else size]
        for i in range(0, len(run), step)
    ]
    return [chunk[0] if len(chunk) == 1 else joined(chunk, "long chains") for chunk in chunks]


def joined(groups: list[Group], reason: str) -> Group:
    ends = dict.fromkeys([groups[0].title, groups[-1].title])
    return Group(
        [node for group in groups for node in group.nodes], " to ".join(ends) * all(ends), reason
    )

"""Groups of nodes that share a box.

Each is a stretch of the forward pass, so the arrows between groups never form a cycle.
"""

import math
from bisect import bisect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from gradsan.model.graph import Node

# These bound the search for repeats, which would otherwise be quadratic in the number of groups.
_LONGEST_PERIOD = 2000
_MOST_PERIODS = 40
_MOST_BOXES_ON_A_PATH = 3


@dataclass
class Group:
    nodes: list[Node]
    """In the order of the forward pass."""
    title: str = ""
    reason: str = ""
    """What kind of thing was folded, for the caption."""


class _Repeat(NamedTuple):
    period: int
    times: int

    @property
    def length(self) -> int:
        return self.period * self.times


def singly(nodes: Sequence[Node]) -> list[Group]:
    return [Group([node]) for node in nodes]


def nodes_of(groups: list[Group]) -> list[Node]:
    nodes = []
    for group in groups:
        nodes += group.nodes
    return nodes


def by_line(nodes: Sequence[Node]) -> list[Group]:
    def line(node: Node) -> Hashable:
        if node.stack and not node.leaf:
            return node.stack[0][:2]
        return node

    groups = []
    for _, run in groupby(nodes, line):
        group = Group(list(run))
        if len(group.nodes) > 1:
            group.reason = "the ops of one line"
        groups.append(group)
    return groups


def along_path(nodes: Sequence[Node]) -> list[Group]:
    """A few groups for nodes that only lead to what a picture is about."""
    return squeezed(by_line(nodes), _MOST_BOXES_ON_A_PATH)


def repeats(groups: list[Group], size: Callable[[list[Node]], int]) -> list[Group]:
    """Where a stretch comes again and again, the first stays and the others fold."""
    symbols = _as_symbols(groups, size)
    occurrences: dict[int, list[int]] = {}
    for position, symbol in enumerate(symbols):
        occurrences.setdefault(symbol, []).append(position)
    result = []
    start = 0
    while start < len(groups):
        positions = occurrences[symbols[start]]
        later = bisect(positions, start)
        periods = [position - start for position in positions[later : later + _MOST_PERIODS]]
        repeat = _longest_repeat(symbols, start, periods)
        result += groups[start : start + repeat.period]
        if repeat.times > 1:
            folded = nodes_of(groups[start + repeat.period : start + repeat.length])
            result.append(Group(folded, f"{repeat.times - 1:,} more rounds of the same", "repeats"))
        start += repeat.length
    return result


def _as_symbols(groups: list[Group], size: Callable[[list[Node]], int]) -> list[int]:
    """A number for each group. Groups that end alike and save about as much get the same one."""
    numbers: dict[Hashable, int] = {}
    symbols = []
    for group in groups:
        last = group.nodes[-1]
        magnitude = size(group.nodes).bit_length() // 2
        symbols.append(
            numbers.setdefault((last.name, last.site, group.title, magnitude), len(numbers))
        )
    return symbols


def _longest_repeat(symbols: list[int], start: int, periods: list[int]) -> _Repeat:
    """Of these rising periods, the one that repeats furthest, and at least three times."""
    best = _Repeat(1, 1)
    for period in periods:
        if period > _LONGEST_PERIOD or start + 3 * period > len(symbols):
            break
        if period % best.period == 0 and period < best.length:
            continue  # a multiple of the best period gets no further
        if not _may_repeat(symbols, start, period):
            continue
        pattern = symbols[start : start + period]
        end = start + period
        while symbols[end : end + period] == pattern:
            end += period
        repeat = _Repeat(period, (end - start) // period)
        if repeat.times > 2 and repeat.length > max(best.length, 4):
            best = repeat
    return best


def _may_repeat(symbols: list[int], start: int, period: int) -> bool:
    """A cheap test that rules out most periods."""
    second = start + period
    in_third = min(second + period + 1, len(symbols) - 1)
    return symbols[start + 1] == symbols[second + 1] == symbols[in_third]


def squeezed(groups: list[Group], most: int) -> list[Group]:
    """Joins neighbours until there is room. Groups with a title of their own stay if they can."""
    if len(groups) <= most:
        return groups
    runs = [(titled, list(run)) for titled, run in groupby(groups, lambda group: bool(group.title))]
    kept = sum(len(run) for titled, run in runs if titled)
    if kept + len(runs) > most:
        runs = [(False, groups)]
        kept = 0
    room = max(most - kept - len(runs) + 1, 1)
    chunk_size = math.ceil((len(groups) - kept) / room)
    result = []
    for titled, run in runs:
        if titled:
            result += run
            continue
        for start in range(0, len(run), chunk_size):
            chunk = run[start : start + chunk_size]
            result.append(chunk[0] if len(chunk) == 1 else joined(chunk, "long chains"))
    return result


def joined(groups: list[Group], reason: str) -> Group:
    first = groups[0].title
    last = groups[-1].title
    if not first or not last:
        title = ""
    elif first == last:
        title = first
    else:
        title = f"{first} to {last}"
    return Group(nodes_of(groups), title, reason)

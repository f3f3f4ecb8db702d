"""How the state of two runs differs: their weights, buffers, variables and random generators."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from gradsan.model.trial import Snapshot, Value
from gradsan.trials.steps import COARSE_TOLERANCE, is_near

TOLERANCE = 1e-4


class Match(NamedTuple):
    name: str
    before: Value
    after: Value
    is_same: bool


@dataclass(frozen=True)
class Scope:
    """Which of the values that both runs have are held to be the same."""

    identifiers: Collection[str] = ()
    """A Python number counts only under one of these: others may measure time or memory."""
    unsteady: Collection[str] = ()
    """The names of those that differ between two runs of one program."""
    spares_writes: bool = False
    """Whether a variable may differ because the second run no longer writes to it in place."""
    spares_variables: bool = False

    def covers(self, name: str, before: Value, after: Value) -> bool:
        if name in self.unsteady:
            return False
        if self.spares_variables and before.sort in ("variable", "number"):
            return False
        if before.sort == after.sort == "number":
            return any(word in self.identifiers for word in words(name))
        if "number" in (before.sort, after.sort):
            # A sum in Python keeps what half precision rounds away.
            return not (before.coarse or after.coarse)
        return not (self.spares_writes and is_written_less(before, after))


def is_written_less(before: Value, after: Value) -> bool:
    """If a new tensor replaces a write in place, other names for the old one keep its values."""
    return before.sort == "variable" and after.writes < before.writes


def words(name: str) -> list[str]:
    return re.findall(r"[^\W\d]\w*", name)


def matches(
    before: list[Snapshot], after: list[Snapshot], scope: Scope, tolerance: float = TOLERANCE
) -> Iterator[Match]:
    """An edit may move a call or an update within its step, so any two snapshots may match."""
    theirs = _by_name(after)
    for name, values in _by_name(before).items():
        others = theirs.get(name)
        if others and scope.covers(name, values[-1], others[-1]):
            is_same = any(_is_same(*pair, tolerance) for pair in product(values, others))
            yield Match(name, values[0], others[0], is_same)


def unsteady(first: list[Snapshot], second: list[Snapshot]) -> set[str]:
    """The names that differ between two runs of one program, at any moment that both reached."""
    names = set()
    theirs = _by_moment(second)
    for moment, ours in _by_moment(first).items():
        other = theirs.get(moment, {})
        for name in ours.keys() & other.keys():
            # A time may be close by chance, so only what a device rounds at will gets a margin.
            if not _is_same(ours[name], other[name], 0.0):
                names.add(name)
    return names


def _by_moment(snapshots: Iterable[Snapshot]) -> dict[tuple[int, str], dict[str, Value]]:
    return {(snapshot.step, snapshot.moment): snapshot.values for snapshot in snapshots}


def _by_name(snapshots: Iterable[Snapshot]) -> dict[str, list[Value]]:
    by_name: dict[str, list[Value]] = {}
    for snapshot in snapshots:
        for name, value in snapshot.values.items():
            by_name.setdefault(name, []).append(value)
    return by_name


def _is_same(before: Value, after: Value, tolerance: float) -> bool:
    if before.coarse or after.coarse:
        tolerance = COARSE_TOLERANCE
    margin = tolerance * (before.sketch.norm + tolerance)  # what should be zero is rounding noise
    return before.size == after.size and is_near(before.sketch, after.sketch, margin)

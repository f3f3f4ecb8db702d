"""Whether two ops gave the same numbers, judged by sums that do not depend on their layout."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from gradsan.model.recording import Op, Summary

_SPREAD = 4
"""Independent errors move a sum by about the tolerance times the norm. This leaves some room."""
_SHARED_ERROR = 1 / 30
"""The part of the tolerance by which all elements may err in one direction."""


def agree(a: Summary, b: Summary, tolerance: float) -> bool:
    """Compares sums, and then means: what does not depend on the batch is repeated in each part."""
    if _agree_in_sums(a, b, tolerance):
        return True
    return a.count != b.count and _agree_in_sums(a, _resized(b, a.count), tolerance)


def _agree_in_sums(a: Summary, b: Summary, tolerance: float) -> bool:
    norm = math.sqrt(max(a.squares, b.squares))
    slack = tolerance * (_SPREAD * norm + _SHARED_ERROR * max(a.absolute, b.absolute))
    if abs(a.total - b.total) > slack or abs(a.absolute - b.absolute) > slack:
        return False
    return abs(math.sqrt(a.squares) - math.sqrt(b.squares)) <= tolerance * norm


def _resized(summary: Summary, count: int) -> Summary:
    factor = count / max(summary.count, 1)
    return Summary(
        count, summary.total * factor, summary.absolute * factor, summary.squares * factor
    )


def _scalars_agree(a: Summary, b: Summary, tolerance: float) -> bool:
    """The losses of the parts add up or average to that of the batch. Their squares do not."""
    if math.isclose(a.total, b.total, rel_tol=tolerance):
        return True
    return math.isclose(a.total, _resized(b, a.count).total, rel_tol=tolerance)


def results_agree(a: Op, b: Op, tolerance: float) -> bool:
    alike = _scalars_agree if a.is_scalar and b.is_scalar else agree
    return alike(a.result, b.result, tolerance) or alike(a.first_result, b.first_result, tolerance)


class OpIndex:
    """Finds the ops of a trace that have given results, without trying each."""

    def __init__(self, ops: list[Op]) -> None:
        self._ops = ops
        self._entries: list[tuple[float, int]] = []
        for index, op in enumerate(ops):
            self._entries += [(size, index) for size in _sizes(op)]
        self._entries.sort()

    def counterparts(self, op: Op, tolerance: float) -> Iterator[Op]:
        seen = set()
        for size in _sizes(op):
            start = bisect_left(self._entries, (size * (1 - tolerance), -1))
            end = bisect_right(self._entries, (size * (1 + 2 * tolerance), len(self._ops)))
            for position in range(start, end):
                index = self._entries[position][1]
                if index not in seen and results_agree(op, self._ops[index], tolerance):
                    yield self._ops[index]
                seen.add(index)

    def has(self, op: Op, tolerance: float) -> bool:
        return next(self.counterparts(op, tolerance), None) is not None


def _sizes(op: Op) -> set[float]:
    """Two ops that agree have one of these in common."""
    sizes = set()
    for summary in (op.result, op.first_result):
        count = max(summary.count, 1)
        sizes |= {math.sqrt(summary.squares), math.sqrt(summary.squares / count)}
        if op.is_scalar:
            sizes |= {abs(summary.total), abs(summary.total) / count}
    return set(filter(math.isfinite, sizes))

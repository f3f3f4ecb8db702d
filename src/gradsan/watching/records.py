"""What is known of where and when a node was made."""

import bisect
import weakref
from collections.abc import Callable

from gradsan.model.site import Stack


class Span:
    """The time between two backward calls. It lives as long as a node that was made in it."""

    __slots__ = ("__weakref__", "index", "step", "stretches")

    def __init__(self, index: int) -> None:
        self.index = index
        self.step: int | None = None
        """The step of the call that ended it."""
        self.stretches: list[tuple[int, int, Stack]] = []
        """The ranges of sequence numbers that went unrecorded, each with its line."""


class Record(list[str]):
    """Shared by the nodes that one place makes in one span. A list, because anomaly mode takes nothing else."""

    __slots__ = ("__weakref__", "span", "stack")
    span: Span
    stack: Stack

    def __bool__(self) -> bool:
        return True

    def carrying(self, lines: list[str]) -> "Record":
        copy = Record(lines)
        copy.span, copy.stack = self.span, self.stack
        return copy


spans_with_stretches: set[weakref.ref[Span]] = set()
"""Few: nothing goes unrecorded while many spans are alive."""
unsettled: set[Callable[[], None]] = set()
"""Each adds a stretch that is not yet in its span."""


def forget_stretches(below: float) -> None:
    """Where another count of nodes may have reached their numbers."""
    for span in filter(None, [reference() for reference in list(spans_with_stretches)]):
        span.stretches[:] = [stretch for stretch in span.stretches if stretch[0] >= below]


def in_stretch(sequence: int) -> Record | None:
    """For a node that was made while the recording was off."""
    while unsettled:
        unsettled.pop()()
    for span in filter(None, [reference() for reference in list(spans_with_stretches)]):
        place = bisect.bisect(span.stretches, sequence, key=lambda stretch: stretch[0])
        if place and sequence < span.stretches[place - 1][1]:
            record = Record()
            record.span, record.stack = span, span.stretches[place - 1][2]
            return record
    return None

"""What is known of where and when a node was made."""

import bisect
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.nn import Module

from gradsan._torch import nodes, origins
from gradsan.model.site import Site, Stack
from gradsan.observe.graph.templates import Gap

_MOST_RECENT = 8

FREED_BY, LAST_RUN, HELD, CUTS = "gradsan.freed", "gradsan.ran", "gradsan.held", "gradsan.cuts"
"""Keys of a node's metadata: the walked call that freed it, or else ran it last; the walked call that ran it last;
who held its output; and the cuts that its constant operands come from."""


class Span:
    """The time between two backward calls. It lives as long as a node that was made in it."""

    __slots__ = ("__weakref__", "index", "step", "unrecorded")

    def __init__(self, index: int) -> None:
        self.index = index
        self.step: int | None = None
        """The step of the call that ended it."""
        self.unrecorded: list[Gap] = []


class Callers(NamedTuple):
    """The modules that were running when a node was made, outermost first."""

    modules: tuple[weakref.ref[Module], ...]
    outside: int | None = None
    """In a checkpointed region: how many of them are outside it."""
    region: Stack = ()


class Record(list[str]):
    """Shared by the nodes that one place makes in one span. A list, because anomaly mode takes nothing else."""

    __slots__ = ("__weakref__", "callers", "span", "stack")
    span: Span
    stack: Stack
    callers: Callers
    """Not set unless modules were noted."""

    def __bool__(self) -> bool:
        return True

    def carrying(self, lines: list[str]) -> "Record":
        copy = Record(lines)
        copy.span, copy.stack = self.span, self.stack
        if hasattr(self, "callers"):
            copy.callers = self.callers
        return copy


_recent_gaps: deque[tuple[int, weakref.ref[Span], list[Gap]]] = deque(maxlen=_MOST_RECENT)
"""A node can outlive the recorded nodes of its span, if it was not computed from them."""
_spans_with_gaps: set[weakref.ref[Span]] = set()
"""Few: nothing goes unrecorded while many spans are alive."""
unsettled: set[Callable[[], None]] = set()
"""Each adds a range of unrecorded nodes that is not yet in its span."""
inferred: set[Site] = set()
"""The lines that have been worked out, and not recorded, since a detector's hook began."""


def note_gap(span: Span, gap: Gap) -> None:
    if not span.unrecorded:
        _spans_with_gaps.add(reference := weakref.ref(span, _spans_with_gaps.discard))
        _recent_gaps.append((span.index, reference, span.unrecorded))
    span.unrecorded.append(gap)


def _all_gaps() -> Iterator[tuple[Span | int, list[Gap]]]:
    """Each list with its span, or with the index of one that has died."""
    yield from (
        (span, span.unrecorded) for reference in list(_spans_with_gaps) if (span := reference())
    )
    yield from (
        (index, gaps) for index, reference, gaps in list(_recent_gaps) if reference() is None
    )


def forget_unrecorded(below: float) -> None:
    """Where another count of nodes may have reached their numbers."""
    for _, gaps in _all_gaps():
        gaps[:] = [gap for gap in gaps if gap[0] >= below]


def _of_unrecorded(node: nodes.LiveNode) -> Record | None:
    """For a node that was made while the recording was off."""
    while unsettled:
        unsettled.pop()()
    sequence = nodes.sequence(node)
    for span, gaps in _all_gaps() if type(node) is not nodes.ACCUMULATE_GRAD else ():
        if gaps and gaps[0][0] <= sequence < gaps[-1][1]:
            start, stop, callee, returned = gaps[
                bisect.bisect(gaps, sequence, key=lambda gap: gap[0]) - 1
            ]
            offset, name = sequence - start, node.name()
            if sequence < stop and (
                returned or callee.usual.names.get(offset) == name
            ):  # else it may be a handler's
                record = Record()
                record.span = Span(span) if isinstance(span, int) else span
                record.stack, is_inferred = callee.line_of(
                    offset, stop - start if returned else callee.usual.length, name
                )
                inferred.update(record.stack[:is_inferred])
                return record
    return None


def recorded(metadata: Iterable[dict[str, Any]]) -> Iterable[Record]:
    """Of nodes with this metadata, each record once."""
    return {
        id(record): record for record in map(origins.record_of, metadata) if type(record) is Record
    }.values()


def record_of(node: nodes.LiveNode) -> Record | None:
    record = origins.record_of(node.metadata)
    return record if type(record) is Record else _of_unrecorded(node)

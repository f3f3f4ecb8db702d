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

# Keys in a node's metadata.
FREED_BY = "gradsan.freed"
"""The walked call that freed it, or else the last that ran it."""
LAST_RUN = "gradsan.ran"
"""The last walked call that ran it."""
HELD = "gradsan.held"
"""The variables that were seen to hold its output."""
CUTS = "gradsan.cuts"
"""The cuts that its constant operands come from."""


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
    """Shared by the nodes that one place makes in one span.

    Anomaly mode stores it in place of a traceback's lines, and takes nothing but a list.
    """

    __slots__ = ("__weakref__", "callers", "span", "stack")
    span: Span
    stack: Stack
    callers: Callers
    """Not set unless modules were noted."""

    def __bool__(self) -> bool:
        return True

    def carrying(self, lines: list[str]) -> "Record":
        """A copy that also has a real traceback, for a user who has switched anomaly mode on."""
        copy = Record(lines)
        copy.span = self.span
        copy.stack = self.stack
        if hasattr(self, "callers"):
            copy.callers = self.callers
        return copy


_recent_gaps: deque[tuple[int, weakref.ref[Span], list[Gap]]] = deque(maxlen=_MOST_RECENT)
"""A node can outlive the recorded nodes of its span, if it was not computed from them."""
_spans_with_gaps: set[weakref.ref[Span]] = set()
"""There are few, since nothing goes unrecorded while many spans are alive."""
unsettled: set[Callable[[], None]] = set()
"""Each adds a range of unrecorded nodes that is not yet in its span."""
inferred: set[Site] = set()
"""The lines that have been worked out, and not recorded, since a detector's hook began."""


def note_gap(span: Span, gap: Gap) -> None:
    if not span.unrecorded:
        reference = weakref.ref(span, _spans_with_gaps.discard)
        _spans_with_gaps.add(reference)
        _recent_gaps.append((span.index, reference, span.unrecorded))
    span.unrecorded.append(gap)


def _all_gaps() -> Iterator[tuple[Span | int, list[Gap]]]:
    """Each span's gaps, with the span, or with its index if it has died."""
    for reference in list(_spans_with_gaps):
        span = reference()
        if span is not None:
            yield span, span.unrecorded
    for index, reference, gaps in list(_recent_gaps):
        if reference() is None:
            yield index, gaps


def forget_unrecorded(below: float) -> None:
    """For when another thread, which numbers its own nodes, may have used these numbers too."""
    for _, gaps in _all_gaps():
        gaps[:] = [gap for gap in gaps if _start_of(gap) >= below]


def _start_of(gap: Gap) -> int:
    return gap[0]


def _of_unrecorded(node: nodes.LiveNode) -> Record | None:
    """For a node that was made while the recording was off."""
    while unsettled:
        unsettled.pop()()
    if type(node) is nodes.ACCUMULATE_GRAD:
        return None
    sequence = nodes.sequence(node)
    for span, gaps in _all_gaps():
        position = bisect.bisect(gaps, sequence, key=_start_of)
        if position == 0:
            continue
        stack = _line_in_gap(node, sequence, gaps[position - 1])
        if stack is not None:
            record = Record()
            record.span = Span(span) if isinstance(span, int) else span
            record.stack = stack
            return record
    return None


def _line_in_gap(node: nodes.LiveNode, sequence: int, gap: Gap) -> Stack | None:
    """None if the node is not of this gap's call. Empty if it is, but its line is unknown."""
    start, stop, callee, returned = gap
    if sequence >= stop:
        return None
    offset = sequence - start
    name = node.name()
    # If the call raised, the exception's handler may have made the node.
    if not returned and callee.usual.names.get(offset) != name:
        return None
    length = stop - start if returned else callee.usual.length
    stack, is_inferred = callee.line_of(offset, length, name)
    if stack and is_inferred:
        inferred.add(stack[0])
    return stack


def recorded(metadata: Iterable[dict[str, Any]]) -> Iterable[Record]:
    """The records in these nodes' metadata, each once."""
    by_identity = {}
    for record in map(origins.record_of, metadata):
        if type(record) is Record:
            by_identity[id(record)] = record
    return by_identity.values()


def record_of(node: nodes.LiveNode) -> Record | None:
    record = origins.record_of(node.metadata)
    return record if type(record) is Record else _of_unrecorded(node)


def step_of(node: nodes.LiveNode) -> int | None:
    record = record_of(node)
    return record.span.step if record else None


def stack_of(node: nodes.LiveNode) -> Stack:
    record = record_of(node)
    return record.stack if record else ()

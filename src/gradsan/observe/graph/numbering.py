"""Puts nodes in the order in which they were made, whichever thread made them.

Each thread numbers its nodes from zero. On a GPU, a pass with create_graph=True makes its nodes on
the device's thread. Those are given fractions, just below the number that the caller had reached.
"""

import bisect
import threading
from functools import cached_property
from typing import NamedTuple

from gradsan._torch import nodes
from gradsan.model.events import Call
from gradsan.model.history import History
from gradsan.observe.graph.records import stack_of

_MOST_NODES = 2**20
"""Of one pass on a device's thread."""


class MadeByPass(NamedTuple):
    call: Call
    sequence: float


class _PassStart(NamedTuple):
    sequence: int
    call: Call


class Numbering:
    """For the current thread, and the calls that it has made so far."""

    def __init__(self, history: History) -> None:
        self._history = history

    def sequence(self, node: nodes.LiveNode) -> float:
        """It can be compared with the numbers in events and snapshots."""
        number = nodes.sequence(node)
        if stack_of(node):
            return number
        made = self.find_pass(number)
        return made.sequence if made else number

    def find_pass(self, number: float) -> MadeByPass | None:
        """For a node that has no frame of the user's."""
        here = _latest(self._starts_here, number)
        if here and number < here.call.sequences.stop:
            return MadeByPass(here.call, number)
        on_worker = _latest(self._starts_on_worker, number)
        if on_worker is None:
            return None
        fraction = min(number - on_worker.sequence + 1, _MOST_NODES - 1) / _MOST_NODES
        return MadeByPass(on_worker.call, on_worker.call.sequences.start - 1 + fraction)

    @cached_property
    def _calls(self) -> list[Call]:
        thread = threading.get_ident()
        return [call for call in list(self._history.calls) if call.thread == thread]

    @cached_property
    def _starts_here(self) -> list[_PassStart]:
        return [_PassStart(call.sequences.start, call) for call in self._calls if call.sequences]

    @cached_property
    def _starts_on_worker(self) -> list[_PassStart]:
        starts = []
        for call in self._calls:
            if call.worker_sequence is not None:
                starts.append(_PassStart(call.worker_sequence, call))
        return sorted(starts, key=lambda start: start.sequence)


def _latest(starts: list[_PassStart], number: float) -> _PassStart | None:
    position = bisect.bisect(starts, number, key=lambda start: start.sequence)
    return starts[position - 1] if position else None

"""Puts nodes in the order in which they were made, whichever thread made them.

Each thread numbers its nodes from zero, and on a GPU a pass with create_graph=True makes its nodes on the device's
thread. Those are given fractions, just below the number that the calling thread had reached.
"""

import bisect
import threading
from functools import cached_property
from typing import NamedTuple

from gradsan._torch import nodes
from gradsan.model.events import Call
from gradsan.model.history import History
from gradsan.observe.graph.records import record_of

_MOST_NODES = 2**20
"""Of one pass on a device's thread."""


class MadeByPass(NamedTuple):
    call: Call
    sequence: float


class Numbering:
    """For the current thread, and the calls that it has made so far."""

    def __init__(self, history: History) -> None:
        self._history = history

    def sequence(self, node: nodes.LiveNode) -> float:
        """It can be compared with the numbers in events and snapshots."""
        number = nodes.sequence(node)
        record = record_of(node)
        if record and record.stack:
            return number
        made = self.find_pass(number)
        return made.sequence if made else number

    def find_pass(self, number: float) -> MadeByPass | None:
        """For a node that has no frame of the user's."""
        if (found := _latest(self._starts_here, number)) and number < found[1].sequences.stop:
            return MadeByPass(found[1], number)
        if found := _latest(self._starts_on_worker, number):
            start, call = found
            fraction = min(number - start + 1, _MOST_NODES - 1) / _MOST_NODES
            return MadeByPass(call, call.sequences.start - 1 + fraction)
        return None

    @cached_property
    def _calls(self) -> list[Call]:
        thread = threading.get_ident()
        return [call for call in list(self._history.calls) if call.thread == thread]

    @cached_property
    def _starts_here(self) -> list[tuple[int, Call]]:
        return [(call.sequences.start, call) for call in self._calls if call.sequences]

    @cached_property
    def _starts_on_worker(self) -> list[tuple[int, Call]]:
        starts = [
            (call.worker_sequence, call) for call in self._calls if call.worker_sequence is not None
        ]
        return sorted(starts, key=lambda pair: pair[0])


def _latest(starts: list[tuple[int, Call]], number: float) -> tuple[int, Call] | None:
    place = bisect.bisect(starts, number, key=lambda pair: pair[0])
    return starts[place - 1] if place else None

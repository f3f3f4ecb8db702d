"""Recording less in a loop that repeats. A call that has always made the same nodes is recorded by its first alone.

PyTorch numbers nodes in the order in which it makes them, so the others are known by their numbers. The called
frame carries an object whose death says that the call has returned. The loop's own lines are always recorded.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from gradsan._torch import nodes
from gradsan._torch.nodes import LiveNode, next_sequence
from gradsan._torch.origins import Origins
from gradsan.model.history import History
from gradsan.observe import stacks
from gradsan.observe.graph.records import Record, Span, note_gap, unsettled
from gradsan.observe.graph.templates import Callee, Template
from gradsan.observe.sampler import Sampler

SHORTEST = 6
"""With fewer nodes, switching costs more than it saves."""
_AGREEMENTS, _MOST_PLACES = 2, 5000
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _ignore(*event: object) -> None:
    """Stands as a frame's trace function, which nothing calls unless a debugger starts."""


class RepeatedCalls:
    def __init__(self, history: History, sampler: Sampler, count: Callable[[int], Span]) -> None:
        """`count` is told how many nodes went unrecorded, and gives their span."""
        self.history, self.sampler, self.count = history, sampler, count
        self.open: set[int] = set()
        """The places whose calls are not taken as a whole: they lead to a backward call, or do not repeat."""
        self.starts: dict[int, dict[int, Callee]] = {}
        """The calls that may go unrecorded, by the place of their first node and then by their own."""
        self.current: tuple[int, int, int, Callee, weakref.ref[Record], object] | None = None
        self.learning: Template | None = None
        self._callees: dict[tuple[int, int], Callee] = {}
        self._closed: set[int] = set()
        self._unnamed: list[tuple[int, Template]] = []
        self._last_skipped: dict[Callee, int] = {}
        self._returns: list[tuple[int, tuple[CodeType, int], object]] = []
        self._caller: list[FrameType] = []
        self._origins = Origins()

    def use(self, origins: Origins, undo: ExitStack) -> None:
        # The finalizer is built of builtins alone. In Python code a signal's handler could run, and
        # what it raises, such as KeyboardInterrupt, would be swallowed.
        # It must not look for the running frame either: sys._getframe() crashes there on Python 3.13.
        places = map(attrgetter("f_code", "f_lasti"), iter(self._caller.pop, None))
        returns = zip(iter(next_sequence, None), places, origins.resuming, strict=False)
        self._origins, self._on_return = origins, partial(next, map(self._returns.append, returns))
        undo.callback(
            setattr, self, "current", None
        )  # after the watch, a finalizer must not switch anything on
        undo.callback(self._caller.clear)

    def skip(self, frame: Any, first: int, record: Record) -> bool:
        """For a node whose place is among the starts. True if the recording is off until its call returns."""
        if self._returns:
            self.end()
        callees, threads = self.starts.get(first, {}), self.sampler.threads
        while (caller := frame.f_back) is not None and (
            place := (id(caller.f_code) << 16) + caller.f_lasti
        ) not in callees:
            frame = caller
        threads.add(get_ident())
        if caller is None or self.current or len(threads) > 1 or frame.f_trace or sys.gettrace():
            return False
        if not self._origins.pause():
            return False
        self._follow(frame, first, place, callees[place], record)
        unsettled.add(self.end)
        return True

    def _follow(self, frame: Any, first: int, place: int, callee: Callee, record: Record) -> None:
        frame.f_trace = carried = partial(_ignore)
        on_return = weakref.ref(carried, self._on_return)
        self.current = (first, place, next_sequence() - 1, callee, weakref.ref(record), on_return)
        self._caller[:] = [frame.f_back]

    def learn(self, frame: FrameType, first: int, record: Record) -> None:
        """For each node that is recorded with its whole stack."""
        if self._returns:
            self.end()
        if self.current is None:
            self._begin_learning(frame, first, record)
        if self.learning and self.current:
            self.learning.stacks.setdefault(next_sequence() - 1 - self.current[2], record.stack)

    def _begin_learning(self, innermost: FrameType, first: int, record: Record) -> None:
        frames = [innermost]
        while (above := frames[-1].f_back) is not None:
            frames.append(above)
        while len(frames) > 1 and stacks.place_of(frames[-1]) in self.open:
            frames.pop()
        caller = frames.pop()
        if (
            not frames
            or (place := stacks.place_of(caller)) in self._closed
            or len(self._callees) > _MOST_PLACES
        ):
            return
        frame = frames[-1]
        is_ours = frame.f_globals.get("__name__", "").startswith("gradsan.")
        if (
            is_ours
            or frame.f_code.co_flags & _RESUMABLE
            or frame.f_trace
            or sys.gettrace()
            or not next_sequence()
        ):
            return
        own = next(
            (i for i, one in enumerate(reversed(frames)) if stacks.is_users_frame(one)), None
        )
        way_in = [] if own is None else [place, *map(stacks.place_of, frames[::-1][:own])]
        self._follow(
            frame, first, place, self._callees.setdefault((first, place), Callee(way_in)), record
        )
        self.learning = Template()

    def end(self) -> None:
        """Settles the last call, and cuts it short if it is open: a traceback may keep its frame for long."""
        if self.current is None:
            return
        (first, place, start, callee, record), self.current = self.current[:5], None
        if self._returns:
            stop, (code, instruction), _ = self._returns.pop()
            in_time = (id(code) << 16) + instruction == place
        else:
            self._caller.clear()
            next(self._origins.resuming)
            stop, in_time = next_sequence(), place in stacks.key_of(sys._getframe())  # noqa: SLF001
            callee.is_irregular |= in_time and not self.learning
            in_time &= not self.learning  # only a part of it has been seen
        if self.learning:
            learned, self.learning, learned.length = self.learning, None, stop - start
            if in_time and len(learned.stacks) * 2 > learned.length:
                self._add(first, place, start, callee, learned)
            return
        span = self.count(stop - start - 1)
        note_gap(span, (start, stop, callee, in_time))
        self._last_skipped[callee] = span.index
        if not in_time or stop - start not in callee.templates:
            callee.is_irregular = True
            self.sampler.note_novelty()
        if (
            callee.is_irregular or record() is None
        ):  # a span is known to live only by its recorded nodes
            callee.is_irregular = True
            self.starts.get(first, {}).pop(place, None)

    def _add(self, first: int, place: int, start: int, callee: Callee, learned: Template) -> None:
        was_odd = callee.is_irregular
        if (
            not callee.way_in and len(learned.lines) > 1
        ):  # a library's call, with code of the user's under it
            callee.way_in = [place]
        self._unnamed = [*self._unnamed[-_MOST_PLACES:], (start, callee.learn(learned))]
        self.starts.get(first, {}).pop(place, None)
        if not self.starts.get(first):
            self.starts.pop(first, None)
        if callee.is_irregular and callee.way_in and (was_odd or callee.is_full):
            self.open.update(callee.way_in)  # what it calls in turn may still repeat
        elif callee.is_full or (
            callee.agreements >= _AGREEMENTS and max(callee.templates) < SHORTEST
        ):
            self._closed.add(place)
        elif callee.agreements >= _AGREEMENTS and not callee.is_irregular and callee.usual.names:
            self.starts.setdefault(first, {})[place] = callee

    def name_nodes(self, walked: Iterable[LiveNode]) -> None:
        """The callback is not told a node's op, so templates get theirs from the walk that follows."""
        unnamed, self._unnamed = [pair for pair in self._unnamed if not pair[1].names], []
        names = {nodes.sequence(node): node.name() for node in walked} if unnamed else {}
        for start, template in unnamed:
            template.names = {
                offset: names[start + offset]
                for offset in template.stacks
                if start + offset in names
            }

    def settle(self) -> None:
        """Tells the history which lines the unrecorded calls have run."""
        self.end()
        last_made = self.history.last_made
        while self._last_skipped:
            callee, index = self._last_skipped.popitem()
            last_made.update(
                {stack: max(index, last_made.get(stack, 0)) for stack in callee.usual.lines}
            )

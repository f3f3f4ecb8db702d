"""Recording less in a loop that repeats: all nodes of one call into a library belong to one line of the user's.

So only the first is recorded, and the others are known by their sequence numbers. The library's outermost
frame carries an object whose death says that the call has returned.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from threading import get_ident
from types import CodeType, FrameType

from gradsan._torch.nodes import next_sequence
from gradsan._torch.origins import Origins
from gradsan.model.site import Site, Stack
from gradsan.record import stacks
from gradsan.record.records import Record, Span, spans_with_gaps, unsettled
from gradsan.record.sampler import Sampler

SHORTEST = 12
"""With fewer nodes, switching costs more than it saves."""
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _ignore(*event: object) -> None:
    """Stands as a frame's trace function, which nothing calls unless a debugger starts."""


class LibraryCalls:
    def __init__(self, sampler: Sampler, count: Callable[[int], Span]) -> None:
        """`count` is told how many nodes went unrecorded, and gives their span."""
        self.sampler, self.count = sampler, count
        self.refused: set[int] = set()
        """The places whose nodes are all recorded."""
        self.callers: set[Site] = set()
        """The places under which a line of the user's has made a node."""
        self.lengths: dict[int, int] = {}
        self.current: tuple[int, int, Stack, weakref.ref[Record], object] | None = None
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
        undo.callback(setattr, self, "current", None)  # after the watch, a finalizer must not switch anything on
        undo.callback(self._caller.clear)

    def is_known(self, place: int) -> bool:
        return place in self.lengths and place not in self.refused

    def begin(self, caller: FrameType, place: int, record: Record) -> bool:
        """Called for the first node of a call. True if the recording is off until that returns."""
        threads = self.sampler.threads
        threads.add(get_ident())
        if self._returns:
            self.end()
        frame = sys._getframe()  # noqa: SLF001
        while (above := frame.f_back) is not caller and above is not None:
            frame = above
        if place not in self.lengths and not self._is_worth_trying(frame, record):
            self.refused.add(place)
        if place in self.refused or self.current or len(threads) > 1 or frame.f_trace or sys.gettrace():
            return False
        if not self._origins.pause():
            return False
        frame.f_trace = carried = partial(_ignore)
        on_return = weakref.ref(carried, self._on_return)
        self.current = (place, next_sequence() - 1, record.stack, weakref.ref(record), on_return)
        self._caller[:] = [caller]
        unsettled.add(self.end)
        return True

    def _is_worth_trying(self, frame: FrameType, record: Record) -> bool:
        in_library = not frame.f_globals.get("__name__", "").startswith("gradsan.")
        returns = not frame.f_code.co_flags & _RESUMABLE
        return in_library and returns and next_sequence() > 0 and record.stack[0] not in self.callers

    def end(self) -> None:
        """Settles the last call, and cuts it short if it is open: a traceback may keep its frame for long."""
        unsettled.discard(self.end)
        if self.current is None:
            return
        (place, start, stack, first), self.current = self.current[:4], None
        if self._returns:
            stop, (code, instruction), _ = self._returns.pop()
            in_time = id(code) + instruction == place
        else:
            self._caller.clear()
            next(self._origins.resuming)
            stop, in_time = next_sequence(), place in stacks.key_of(sys._getframe())  # noqa: SLF001
        if in_time:
            span = self.count(stop - start - 1)
            span.unrecorded.append((start, stop, stack))
            spans_with_gaps.add(weakref.ref(span, spans_with_gaps.discard))
        if not in_time or self.lengths.setdefault(place, stop - start) != stop - start:
            self.refused.add(place)
            self.sampler.note_novelty()
        elif stop - start < SHORTEST or first() is None:  # a span is known to live only by its recorded nodes
            self.refused.add(place)

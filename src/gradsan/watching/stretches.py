"""Recording less in a loop that repeats: all nodes of one call into a library belong to one line of the user's.

So only the first is recorded, and the others are known by their sequence numbers. The library's outermost
frame carries an object whose death says that the call has returned.
"""

import inspect
import sys
import weakref
from types import FrameType
from typing import TYPE_CHECKING

from gradsan._torch import compiler, origins
from gradsan._torch.nodes import next_sequence
from gradsan.model.site import Site, Stack
from gradsan.watching.records import Record, spans_with_stretches

if TYPE_CHECKING:
    from gradsan.watching.recorder import Recorder

SHORTEST = 5
"""With fewer nodes, switching costs more than it saves."""
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_UNLINKS_FRAMES = sys.version_info >= (3, 11, 1)  # before, a finalizer could see the frame that is dying


class _Return:
    """It stands as a frame's trace function, which nothing calls unless a debugger starts."""

    __slots__ = ("stretches", "ticket")
    stretches: "Stretches"
    ticket: object

    def __call__(self, *event: object) -> None:
        return None

    def __del__(self) -> None:
        try:
            if self.stretches.current is self.ticket:
                self.stretches.end()
        except Exception:
            self.stretches.recorder.on_fault()


compiler.hide(_Return.__del__)


class Stretches:
    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder
        self.origins = origins.Origins()
        self.refused: set[int] = set()
        """The places whose nodes are all recorded."""
        self.callers: set[Site] = set()
        """The places under which a line of the user's has made a node."""
        self.lengths: dict[int, int] = {}
        self.current: tuple[int, int, int, Stack, weakref.ref[Record]] | None = None

    def is_known(self, place: int) -> bool:
        return place in self.lengths and place not in self.refused

    def begin(self, caller: FrameType, place: int, record: Record) -> bool:
        """Called for the first node of a call. True if the recording is off until that returns."""
        frame = sys._getframe()  # noqa: SLF001
        while (above := frame.f_back) is not caller and above is not None:
            frame = above
        if place not in self.lengths and not self._is_worth_trying(frame, record):
            self.refused.add(place)
            return False
        if self.current or frame.f_trace or sys.gettrace():
            return False
        frame.f_trace = watcher = _Return()
        watcher.stretches = self
        watcher.ticket = ticket = (place, id(caller), next_sequence() - 1, record.stack, weakref.ref(record))
        if self.origins.pause():
            self.current = ticket
        return self.current is ticket

    def _is_worth_trying(self, frame: FrameType, record: Record) -> bool:
        in_library = not frame.f_globals.get("__name__", "").startswith("gradsan.")
        returns = not frame.f_code.co_flags & _RESUMABLE and _UNLINKS_FRAMES
        return in_library and returns and next_sequence() > 0 and record.stack[0] not in self.callers

    def end(self) -> None:
        """Also called by whatever needs the recording on: a traceback may keep the frame long after the call."""
        if self.current is None:
            return
        (place, caller, start, stack, first), self.current = self.current, None
        self.origins.resume()
        recorder, stop = self.recorder, next_sequence()
        frame: FrameType | None = sys._getframe()  # noqa: SLF001
        while frame is not None and id(frame) != caller:
            frame = frame.f_back
        in_time = frame is not None and id(frame.f_code) + frame.f_lasti == place
        if in_time:
            recorder.span.stretches.append((start, stop, stack))
            spans_with_stretches.add(weakref.ref(recorder.span, spans_with_stretches.discard))
        recorder.count(stop - start - 1)
        if not in_time or self.lengths.setdefault(place, stop - start) != stop - start:
            self.refused.add(place)
            recorder.deep = recorder.saw_novelty = True
        elif stop - start < SHORTEST or first() is None:  # a span is known to live only by its recorded nodes
            self.refused.add(place)

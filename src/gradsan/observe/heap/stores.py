"""Sees which line adds to a collection.

No hook tells that, so the user's lines are stepped through, as by a debugger, until one does.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradsan.model.site import Site
from gradsan.observe import stacks

_MOST_EVENTS = 100_000


class StoreFinder:
    def __init__(self, stores: dict[str, Site]) -> None:
        self.stores = stores
        self._asked: set[str] = set()
        self._waiting: dict[str, tuple[Callable[[], int], int]] = {}
        self._lines: dict[int, Site] = {}
        """The line that each frame is in, by its id."""
        self._events_left = 0

    def find(self, name: str, length: Callable[[], int]) -> None:
        """`length` gives that of the collection, or -1 once the program has let go of it."""
        is_debugged = sys.gettrace() not in (None, self._on_event)
        if name in self._asked or is_debugged:
            return
        self._asked.add(name)
        self._waiting[name] = length, length()
        self._events_left = _MOST_EVENTS
        for frame in stacks.users_frames(sys._getframe()):  # noqa: SLF001
            _leave_locals_alone(frame)
            frame.f_trace = self._on_event
            self._lines[id(frame)] = _line_of(frame)
        sys.settrace(self._on_event)

    def stop(self) -> None:
        self._waiting.clear()
        self._lines.clear()
        if sys.gettrace() == self._on_event:
            sys.settrace(None)
            for frame in stacks.users_frames(sys._getframe()):  # noqa: SLF001
                frame.f_trace = None

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        self._events_left -= 1
        if not self._waiting or self._events_left < 0:
            return self.stop()
        if not stacks.is_users_frame(frame):
            return None
        running = frame
        if event == "call":  # the line that was running is the caller's
            running = next(iter(stacks.users_frames(frame.f_back)), frame)
        self._check_lengths(self._lines.get(id(running)))
        self._lines[id(frame)] = _line_of(frame)
        return self._on_event

    def _check_lengths(self, last_line: Site | None) -> None:
        for name, (length, before) in list(self._waiting.items()):
            now = length()
            if 0 <= now <= before:
                self._waiting[name] = length, now
                continue
            del self._waiting[name]
            if now > before and last_line:
                self.stores[name] = last_line


def _leave_locals_alone(frame: FrameType) -> None:
    """Once a frame's variables have been read, tracing it copies them at every line.

    That copy would keep tensors alive. Writing the variables back makes Python stop copying.
    """
    if sys.version_info < (3, 13):
        import ctypes

        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


def _line_of(frame: FrameType) -> Site:
    site = stacks.site_at(frame.f_code, frame.f_lasti)
    return Site(site.file, frame.f_lineno, function=site.function)

"""The sessions of this process. Only the innermost watches; the others wait."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gradsan._torch.calls import Request
from gradsan._torch.nodes import LiveNode
from gradsan.kinds.interface import Ending
from gradsan.session.session import Session

_sessions: list[Session] = []
_waiting: set[Session] = set()


def session() -> Session | None:
    if not _sessions:
        return None
    _sessions[-1].recorder.settle()
    return _sessions[-1]


@contextmanager
def releasing(released: set[LiveNode]) -> Iterator[None]:
    """Tells the session that the coming call, though it retains the graph, frees these nodes."""
    watching = session()
    if watching:
        watching.recorder.releasing = released
    try:
        yield
    finally:
        if watching:
            watching.recorder.releasing = set()


def refused(request: Request, error: RuntimeError) -> None:
    """Tells the session of a call that was bound to fail, and so was not begun."""
    watching = session()
    if watching is None or not watching.recorder.active:
        return
    try:
        backward = watching.recorder.describe(request, sys._getframe())  # noqa: SLF001
        watching.backward_ends(backward, error)
    except Exception:
        watching.recorder.give_up()


@contextmanager
def suspended() -> Iterator[None]:
    """Stops watching for a block that has a recorder of its own."""
    watching = session()
    if watching is None or not watching.recorder.active:
        yield
        return
    watching.recorder.stop()
    try:
        yield
    finally:
        watching.start()


def push(new: Session) -> None:
    outer = session()
    if outer:
        if outer.recorder.active:
            _waiting.add(outer)
        outer.recorder.stop()
    _sessions.append(new)
    new.start()


def pop(old: Session, ending: Ending) -> None:
    old.conclude(ending)
    old.recorder.stop()
    _sessions.remove(old)
    _waiting.discard(old)
    outer = session()
    if outer in _waiting:
        _waiting.remove(outer)
        outer.start()

"""Ways to see how much work gradsan does, and to let time pass without waiting."""

import contextlib
from unittest import mock

from gradsan.observe.probes.base import Probe


@contextlib.contextmanager
def counted(owner, name):
    """Gives a list with an item for each call. It keeps no arguments, which gradsan would find in the heap."""
    calls, original = [], getattr(owner, name)

    def counting(*arguments, **options):
        calls.append(None)
        return original(*arguments, **options)

    with mock.patch.object(owner, name, counting):
        yield calls


@contextlib.contextmanager
def emitted(kind):
    """Gives the list of the probes' events of one class."""
    events, emit = [], Probe.emit

    def noting(probe, event):
        if isinstance(event, kind):
            events.append(event)
        emit(probe, event)

    with mock.patch.object(Probe, "emit", noting):
        yield events


class Clock:
    """Stands in for the module `time`. It moves only when somebody sleeps."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 3600, "it waits for ever"

"""Recording less in a loop that repeats.

A call that has always made the same nodes is recorded by its first node alone. PyTorch numbers
nodes in the order in which it makes them, so the others are known by their numbers. The loop's own
lines are always recorded.

Python has no cheap way to tell when a call returns. So the called frame is given an object to
carry, and the death of that object switches the recording on again.
"""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

from gradsan._torch import nodes
from gradsan._torch.nodes import LiveNode, next_sequence
from gradsan._torch.origins import Origins
from gradsan.model import tables
from gradsan.model.history import History
from gradsan.observe import stacks
from gradsan.observe.graph.records import Record, Span, note_gap, unsettled
from gradsan.observe.graph.templates import Callee, Template
from gradsan.observe.sampler import Sampler

SHORTEST = 6
"""With fewer nodes, switching the recording off and on costs more than it saves."""
_RUNS_TO_TRUST = 2
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def _ignore(*event: object) -> None:
    """Stands as a frame's trace function, which nothing calls unless a debugger starts."""


class _FollowedCall:
    """One run of a callee, from its first node until it is settled."""

    __slots__ = ("callee", "caller_place", "first_place", "first_record", "on_return", "start")
    callee: Callee
    caller_place: int
    first_place: int
    """The place in the user's code that made its first node."""
    first_record: weakref.ref[Record]
    on_return: object
    """A weak reference whose callback runs when the call returns."""
    start: int
    """The sequence number of its first node."""


class RepeatedCalls:
    def __init__(self, history: History, sampler: Sampler, count: Callable[[int], Span]) -> None:
        """`count` is told how many nodes went unrecorded, and gives their span."""
        self.history = history
        self.sampler = sampler
        self.count = count
        self.open: set[int] = set()
        """Places whose calls are looked into: they lead to a backward call, or do not repeat."""
        self.skippable: dict[int, dict[int, Callee]] = {}
        """The calls that may go unrecorded, by their first place and then by their caller's."""
        self.current: _FollowedCall | None = None
        self.learning: Template | None = None
        """What the current call has made so far, if that is being recorded."""
        self._callees: dict[tuple[int, int], Callee] = {}
        self._never_skipped: set[int] = set()
        self._unnamed: list[tuple[int, Template]] = []
        """Templates that do not know their ops yet, each with its first sequence number."""
        self._last_skipped_span: dict[Callee, int] = {}
        self._returns: list[tuple[int, tuple[CodeType, int], object]] = []
        """The next sequence number and the caller's place, when the current call returned."""
        self._caller: list[FrameType] = []
        self._origins = Origins()

    def use(self, origins: Origins, undo: ExitStack) -> None:
        self._origins = origins
        # The finalizer is built of builtins alone. In Python code a signal's handler could run, and
        # what it raises, such as KeyboardInterrupt, would be swallowed. Nor may it look for the
        # running frame: sys._getframe() crashes in a finalizer on Python 3.13.
        sequences = iter(next_sequence, None)
        callers = iter(self._caller.pop, None)
        places = map(attrgetter("f_code", "f_lasti"), callers)
        returns = zip(sequences, places, origins.resuming, strict=False)
        self._on_return = partial(next, map(self._returns.append, returns))
        # A frame may outlive the watch, and its finalizer must not switch anomaly mode on then.
        undo.callback(setattr, self, "current", None)
        undo.callback(self._caller.clear)

    def skip(self, frame: Any, first_place: int, record: Record) -> bool:
        """For a node that may be the first of a repeated call. True if the rest go unrecorded."""
        if self._returns:
            self.end()
        threads = self.sampler.threads
        threads.add_current()
        callees = self.skippable.get(first_place, {})
        while True:
            caller = frame.f_back
            if caller is None:
                return False
            caller_place = (id(caller.f_code) << 16) + caller.f_lasti  # as stacks.place_of()
            if caller_place in callees:
                break
            frame = caller
        if self.current or not threads.is_single or _is_debugged(frame):
            return False
        if not self._origins.pause():
            return False
        self._follow(frame, first_place, caller_place, callees[caller_place], record)
        unsettled.add(self.end)
        return True

    def _follow(
        self, frame: Any, first_place: int, caller_place: int, callee: Callee, record: Record
    ) -> None:
        carried = partial(_ignore)
        frame.f_trace = carried
        call = _FollowedCall()
        call.callee = callee
        call.caller_place = caller_place
        call.first_place = first_place
        call.first_record = weakref.ref(record)
        call.on_return = weakref.ref(carried, self._on_return)
        call.start = next_sequence() - 1
        self.current = call
        self._caller[:] = [frame.f_back]

    def learn(self, frame: FrameType, place: int, record: Record) -> None:
        """For each node that is recorded with its whole stack."""
        if self._returns:
            self.end()
        if self.current is None:
            self._begin_learning(frame, place, record)
        if self.learning and self.current:
            offset = next_sequence() - 1 - self.current.start
            self.learning.stacks.setdefault(offset, record.stack)

    def _begin_learning(self, innermost: FrameType, first_place: int, record: Record) -> None:
        caller, *called = self._frames_from_loop(innermost)
        caller_place = stacks.place_of(caller)
        if not called or caller_place in self._never_skipped:
            return
        if len(self._callees) > tables.MOST_LINES or not _can_follow(called[0]):
            return
        new = Callee(_entry_path(caller_place, called))
        callee = self._callees.setdefault((first_place, caller_place), new)
        self._follow(called[0], first_place, caller_place, callee, record)
        self.learning = Template()

    def _frames_from_loop(self, innermost: FrameType) -> list[FrameType]:
        """Outermost first, from the first frame that stands at a place which is not open."""
        frames = [innermost]
        while (above := frames[-1].f_back) is not None:
            frames.append(above)
        while len(frames) > 1 and stacks.place_of(frames[-1]) in self.open:
            frames.pop()
        return frames[::-1]

    def end(self) -> None:
        """Settles the current call. One that has not returned is cut short.

        It may have raised, and a traceback can keep its frame alive for long.
        """
        call = self.current
        if call is None:
            return
        self.current = None
        call.on_return = None
        if self._returns:
            stop, (code, instruction), _ = self._returns.pop()
            # If the caller has moved on, the frame was kept, and later nodes are counted in.
            is_exact = (id(code) << 16) + instruction == call.caller_place
        else:
            stop = next_sequence()
            is_exact = self._cut_short(call)
        if self.learning:
            self._end_learning(call, self.learning, stop, is_exact=is_exact)
        else:
            self._end_skipping(call, stop, is_exact=is_exact)

    def _cut_short(self, call: _FollowedCall) -> bool:
        """Whether all nodes so far are known to be the call's own."""
        self._caller.clear()
        next(self._origins.resuming)
        if self.learning:  # a part of a call is no template
            return False
        is_running = call.caller_place in stacks.key_of(sys._getframe())  # noqa: SLF001
        if is_running:
            call.callee.is_irregular = True
        return is_running

    def _end_skipping(self, call: _FollowedCall, stop: int, *, is_exact: bool) -> None:
        callee = call.callee
        length = stop - call.start
        span = self.count(length - 1)
        note_gap(span, (call.start, stop, callee, is_exact))
        self._last_skipped_span[callee] = span.index
        if not is_exact or length not in callee.templates:
            callee.is_irregular = True
            self.sampler.note_novelty()
        # Leaks are counted by recorded nodes, so the first node has to live as long as the rest.
        if call.first_record() is None:
            callee.is_irregular = True
        if callee.is_irregular:
            self.skippable.get(call.first_place, {}).pop(call.caller_place, None)

    def _end_learning(
        self, call: _FollowedCall, template: Template, stop: int, *, is_exact: bool
    ) -> None:
        self.learning = None
        template.length = stop - call.start
        is_mostly_known = 2 * len(template.stacks) > template.length
        if not (is_exact and is_mostly_known):
            return
        callee = call.callee
        was_irregular = callee.is_irregular
        if not callee.entry_path and len(template.lines) > 1:  # a library calls the user's code
            callee.entry_path = [call.caller_place]
        del self._unnamed[: -tables.MOST_LINES]
        self._unnamed.append((call.start, callee.learn(template)))
        self._decide_whether_to_skip(call, was_irregular=was_irregular)

    def _decide_whether_to_skip(self, call: _FollowedCall, *, was_irregular: bool) -> None:
        callee = call.callee
        callees = self.skippable.pop(call.first_place, {})
        callees.pop(call.caller_place, None)
        has_run_enough = callee.runs >= _RUNS_TO_TRUST
        is_short = has_run_enough and max(callee.templates) < SHORTEST
        if callee.entry_path and (was_irregular or callee.is_full):
            self.open.update(callee.entry_path)  # what it calls in turn may still repeat
        elif callee.is_full or is_short:
            self._never_skipped.add(call.caller_place)
        elif has_run_enough and not callee.is_irregular and callee.usual.names:
            callees[call.caller_place] = callee
        if callees:
            self.skippable[call.first_place] = callees

    def name_nodes(self, walked: Iterable[LiveNode]) -> None:
        """PyTorch does not tell a new node's op, so templates get theirs from the next walk."""
        unnamed = [(start, template) for start, template in self._unnamed if not template.names]
        self._unnamed = []
        if not unnamed:
            return
        names = {nodes.sequence(node): node.name() for node in walked}
        for start, template in unnamed:
            template.names = {}
            for offset in template.stacks:
                if start + offset in names:
                    template.names[offset] = names[start + offset]

    def settle(self) -> None:
        """Tells the history which lines the unrecorded calls have run."""
        self.end()
        last_made = self.history.last_made
        while self._last_skipped_span:
            callee, index = self._last_skipped_span.popitem()
            for stack in callee.usual.lines:
                last_made[stack] = max(index, last_made.get(stack, 0))


def _is_debugged(frame: FrameType) -> bool:
    """A debugger needs the frame's trace function for itself."""
    return bool(frame.f_trace or sys.gettrace())


def _can_follow(frame: FrameType) -> bool:
    if frame.f_globals.get("__name__", "").startswith("gradsan."):
        return False
    if frame.f_code.co_flags & _RESUMABLE:  # a generator's frame lives on after it yields
        return False
    has_sequence_numbers = next_sequence() > 0
    return has_sequence_numbers and not _is_debugged(frame)


def _entry_path(caller_place: int, called: list[FrameType]) -> list[int]:
    path = [caller_place]
    for frame in called:
        if stacks.is_users_frame(frame):
            return path
        path.append(stacks.place_of(frame))
    return []

"""Notes where each node is made. No other code runs for every node, so this does very little.

A node gets a record with its stack and its span. Finding the whole stack is slow. So in most steps
a node is known by its line alone, and gets the callers that this line last had.
"""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradsan._torch import module_calls, nodes
from gradsan.model.history import History
from gradsan.model.site import Site, Stack
from gradsan.model.tables import bound_by_line
from gradsan.observe import stacks
from gradsan.observe.graph.records import Callers, Record, Span
from gradsan.observe.graph.repeats import RepeatedCalls
from gradsan.observe.sampler import Sampler

FIRST_TICK = 64
"""A tick says that a forward pass has grown long. The first comes after so many nodes."""
SAFE_DEPTH = 6000
"""A deeper graph may overflow the C stack when it dies, if Python has seen its nodes."""


class NodeRecorder:
    def __init__(
        self,
        history: History,
        sampler: Sampler,
        on_tick: Callable[[FrameType], None],
        on_fault: Callable[[], None],
    ) -> None:
        self.history = history
        self.sampler = sampler
        self.on_tick = on_tick
        self.on_fault = on_fault
        self.repeats = RepeatedCalls(history, sampler, self._count_unrecorded)
        self.span = Span(0)
        self.live_spans: set[weakref.ref[Span]] = set()
        self._forget_span = self.live_spans.discard
        self.may_be_deep = [False]
        """Whether more than SAFE_DEPTH nodes may be alive. A list, so that it can be shared."""
        self.made_in_span = 0
        """How many nodes the span had at its last tick."""

        self._records_by_place: dict[int, Record] = {}
        self._records_by_stack: dict[object, Record] = {}
        """Both are those of this span."""
        self._last_stack_by_site: dict[Site, Stack] = {}
        self._last_stack_by_place: dict[int, Stack] = {}

        self._first_tick = FIRST_TICK
        self._tick_after = FIRST_TICK
        self.note, self._count, self._exchange_countdown = self._build_note()

    def end_span(self, step: int | None, next_index: int) -> None:
        """`step` is None for a backward call that is only logged."""
        if self.repeats.current:
            self.repeats.end()
        self.sampler.skips_calls = False
        self.span.step = step
        self.span = Span(next_index)
        self.live_spans.add(weakref.ref(self.span, self._forget_span))
        self._records_by_place.clear()
        self._records_by_stack.clear()
        if step is not None:  # the log keeps spans alive, which would make the count too high
            self.may_be_deep[0] = len(self.live_spans) * self._first_tick > SAFE_DEPTH

        nodes_left = self._exchange_countdown(self._first_tick)
        made = self.made_in_span + self._tick_after - nodes_left
        # A forward pass is long only if it is longer than those that ended in a backward call.
        first_tick = made + made // 4
        if first_tick > self._first_tick:
            self._first_tick = first_tick
            self._exchange_countdown(first_tick)
        self._tick_after = self._first_tick
        self.made_in_span = 0

    def _count_unrecorded(self, unrecorded: int) -> Span:
        self._count(unrecorded)
        return self.span

    def _build_note(
        self,
    ) -> tuple[Callable[..., list[str]], Callable[[int], None], Callable[[int], int]]:
        """PyTorch's callback for a new node, and two functions that change its countdown.

        It is a closure, with its helpers written out, because each attribute and each call would
        add some percent to a program of tiny ops.
        """
        countdown = FIRST_TICK
        get_frame = sys._getframe  # noqa: SLF001
        is_users_file = stacks.users_files
        records = self._records_by_place
        find_record = records.get
        last_stacks = self._last_stack_by_place
        last_made = self.history.last_made
        sampler = self.sampler
        first_places = self.repeats.skippable
        skip_call = self.repeats.skip

        def note(depth: int = 1) -> list[str]:
            nonlocal countdown
            countdown -= 1
            try:
                frame: Any = get_frame(depth)
                while not is_users_file[(code := frame.f_code).co_filename]:
                    frame = frame.f_back
                if countdown > 0:
                    place = (id(code) << 16) + frame.f_lasti  # as stacks.place_of()
                    record = find_record(place)
                    if record is not None:
                        return record
                    if not sampler.whole_stacks:
                        stack = last_stacks[place]
                        record = Record()  # as self._new_record()
                        record.span = self.span
                        record.stack = stack
                        last_made[stack] = self.span.index
                        may_skip = sampler.skips_calls and place in first_places
                        if not (may_skip and skip_call(get_frame(depth), place, record)):
                            records[place] = record
                        return record
            except (KeyError, AttributeError, ValueError):
                pass  # the file or the line is new, or the stack has no frame of the user's
            except Exception:
                self.on_fault()
            try:
                return self._note_slowly(get_frame().f_back, is_tick=countdown <= 0)
            except Exception:
                self.on_fault()
                return []

        def count(unrecorded: int) -> None:
            nonlocal countdown
            countdown -= unrecorded

        def exchange_countdown(new: int) -> int:
            nonlocal countdown
            old = countdown
            countdown = new
            return old

        return note, count, exchange_countdown

    def _note_slowly(self, innermost: FrameType | None, *, is_tick: bool) -> list[str]:
        if is_tick:
            self._tick(innermost)
        frame = stacks.nearest_users(innermost)
        if frame is not None and not self.sampler.whole_stacks:
            record = self._record_by_line(frame)
            if record is not None:
                return record
        return self._record_by_stack(innermost, frame)

    def _tick(self, frame: FrameType | None) -> None:
        """Ticks thin out as the forward pass grows."""
        self.made_in_span += self._tick_after
        self._tick_after = max(self.made_in_span // 4, FIRST_TICK // 2)
        self._exchange_countdown(self._tick_after)
        if self.made_in_span > SAFE_DEPTH // 2:
            self.may_be_deep[0] = True
        self.sampler.note_long_forward(self.made_in_span)
        self._records_by_place.clear()
        if frame is not None:
            self.on_tick(frame)

    def _record_by_line(self, frame: FrameType) -> Record | None:
        """None if the line has never made a node."""
        site = stacks.site_at(frame.f_code, frame.f_lasti)
        stack = self._last_stack_by_site.get(site)
        if stack is None:
            return None
        place = stacks.place_of(frame)
        record = self._new_record(stack)
        self._last_stack_by_place[place] = stack
        self._records_by_place[place] = record
        return record

    def _record_by_stack(self, innermost: FrameType | None, users: FrameType | None) -> Record:
        frame = users or innermost
        places = stacks.key_of(frame)
        key: object = places
        callers = None
        if self.sampler.notes_modules:
            callers = _callers(innermost)
            key = (places, *map(id, callers.modules), callers.outside)
        record = self._records_by_stack.get(key)
        if record is None:
            record = self._new_record(self._read_stack(frame))
            self._records_by_stack[key] = record
            if callers:
                record.callers = callers
        if users is None or innermost is None:
            return record
        if self.sampler.learns_calls:
            self.repeats.learn(innermost, places[0], record)
        has_no_callers = users.f_back is None
        if has_no_callers and not (callers or self.repeats.learning):
            self._records_by_place[places[0]] = record
        return record

    def _read_stack(self, frame: FrameType | None) -> Stack:
        stack = stacks.stack_of(stacks.users_frames(frame))
        if stack:
            if stack[0] not in self._last_stack_by_site:
                self.sampler.note_novelty()
                self._records_by_place.clear()
                bound_by_line(self._last_stack_by_site)
            self._last_stack_by_site[stack[0]] = stack
            self._last_stack_by_place.clear()
        # Inside a backward pass this may be a GPU's thread, which runs only while the user's waits.
        if nodes.running_node() is None:
            self.sampler.threads.add_current()
        return stack

    def _new_record(self, stack: Stack) -> Record:
        record = Record()
        record.span = self.span
        record.stack = stack
        last_made = self.history.last_made
        bound_by_line(last_made)
        last_made[stack] = self.span.index
        return record


def _callers(frame: FrameType | None) -> Callers:
    innermost_first: list[weakref.ref[Any]] = []
    checkpoint_frame = None
    inside_checkpoint = 0
    for caller in module_calls.running(frame):
        if isinstance(caller, FrameType):
            checkpoint_frame = caller
            inside_checkpoint = len(innermost_first)
        else:
            innermost_first.append(caller)
    modules = tuple(reversed(innermost_first))
    if checkpoint_frame is None:
        return Callers(modules)
    region, _ = stacks.caller(checkpoint_frame)
    return Callers(modules, len(modules) - inside_checkpoint, region)

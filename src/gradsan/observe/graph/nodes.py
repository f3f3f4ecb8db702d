"""Notes where each node is made. This is the only code that runs per node, so it does as little as it can."""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from gradsan._torch import module_calls, nodes
from gradsan.model.history import History
from gradsan.model.site import Site, Stack
from gradsan.observe import stacks
from gradsan.observe.graph.records import Callers, Record, Span
from gradsan.observe.graph.repeats import RepeatedCalls
from gradsan.observe.sampler import Sampler

FIRST_TICK = 64
SAFE_DEPTH = 6000
_LONGEST_TICK = 20_000
_MOST_STACKS = 20_000


class NodeRecorder:
    """A node is told apart by its whole stack if the sampler says so; else by its line, with the callers last seen."""

    def __init__(
        self,
        history: History,
        sampler: Sampler,
        on_tick: Callable[[FrameType], None],
        on_fault: Callable[[], None],
    ) -> None:
        self.history, self.sampler = history, sampler
        self.on_tick, self.on_fault = on_tick, on_fault
        self.live_spans: set[weakref.ref[Span]] = set()
        self._stopped = False
        self.repeats = RepeatedCalls(history, sampler, self._count_unrecorded)
        self.may_be_deep = [False]
        """Whether enough nodes may be alive to overflow the stack when they die. A list, to be shared."""
        self.made_in_span = 0
        self._records: dict[Any, Record] = {}
        self._by_stack: dict[Any, Record] = {}
        self._stacks: dict[Site, Stack] = {}
        self._known: dict[int, Stack] = {}
        """The same by instruction, for the quick way."""
        self._tick_after = self._first_tick = FIRST_TICK
        self.span = Span(0)
        self._forget_span = self.live_spans.discard
        self.note, self._count, self._exchange_countdown = self._build_note()

    def end_span(self, step: int | None, next_index: int) -> None:
        if self.repeats.current:
            self.repeats.end()
        self.span.step, self.sampler.skips_calls = step, False
        self.span = Span(next_index)
        self.live_spans.add(weakref.ref(self.span, self._forget_span))
        self._records.clear()
        self._by_stack.clear()
        if step is not None:  # a logged call has no step yet, and the log keeps its span alive
            self.may_be_deep[0] = len(self.live_spans) * self._first_tick > SAFE_DEPTH
        made = self.made_in_span + self._tick_after - self._exchange_countdown(self._first_tick)
        self.made_in_span, self._tick_after = 0, self._first_tick
        # A forward pass no longer than those that ended in a backward call is not worth a look.
        if (longer := made + made // 4) > self._first_tick:
            self._first_tick = self._tick_after = longer
            self._exchange_countdown(longer)

    def _count_unrecorded(self, unseen: int) -> Span:
        self._count(unseen)
        return self.span

    def stop(self) -> None:
        self._stopped, self.sampler.skips_calls = True, False
        self._records.clear()
        self._known.clear()

    def _build_note(
        self,
    ) -> tuple[Callable[..., list[str]], Callable[[int], None], Callable[[int], int]]:
        get_frame, is_users, records, countdown = (
            sys._getframe,
            stacks.users_files,
            self._records,
            FIRST_TICK,
        )  # noqa: SLF001
        find, known, last_made = records.get, self._known, self.history.last_made
        sampler, skip, starts = self.sampler, self.repeats.skip, self.repeats.starts

        def note(depth: int = 1) -> list[str]:
            nonlocal countdown
            countdown -= 1
            try:
                frame: Any = get_frame(depth)
                while not is_users[(code := frame.f_code).co_filename]:
                    frame = frame.f_back
                if countdown > 0:
                    key = (id(code) << 16) + frame.f_lasti  # stacks.place_of, without the call
                    if (record := find(key)) is not None:
                        return record
                    if not sampler.whole_stacks:
                        stack = known[key]  # what follows is _record, without the call
                        record = Record()
                        record.span, record.stack, last_made[stack] = (
                            self.span,
                            stack,
                            self.span.index,
                        )
                        if not (
                            key in starts
                            and sampler.skips_calls
                            and skip(get_frame(depth), key, record)
                        ):
                            records[key] = record
                        return record
            except (
                KeyError,
                AttributeError,
                ValueError,
            ):  # a new file or line; no user frame; no frame at all
                pass
            except Exception:
                self.on_fault()
            try:
                return self._note_slowly(get_frame().f_back, countdown <= 0)
            except Exception:
                self.on_fault()
                return []

        def count(unseen: int) -> None:
            nonlocal countdown
            countdown -= unseen

        def exchange_countdown(value: int) -> int:
            nonlocal countdown
            value, countdown = countdown, value
            return value

        return note, count, exchange_countdown

    def _note_slowly(self, start: FrameType | None, tick: bool) -> list[str]:
        if self._stopped:
            return []
        if tick:
            self.made_in_span += self._tick_after
            self._tick_after = min(max(self.made_in_span // 4, FIRST_TICK // 2), _LONGEST_TICK)
            self._exchange_countdown(self._tick_after)
            self.may_be_deep[0] |= self.made_in_span > SAFE_DEPTH // 2
            self.sampler.note_long_forward(self.made_in_span)
            self._records.clear()
            if start is not None:
                self.on_tick(start)
        frame = stacks.nearest_users(start)
        if frame is not None and not self.sampler.whole_stacks:
            site = stacks.site_at(frame.f_code, frame.f_lasti)
            if site in self._stacks:
                place = stacks.place_of(frame)
                self._known[place] = self._stacks[site]
                record = self._records[place] = self._record(self._stacks[site])
                return record
        key = stacks.key_of(frame or start)
        callers = _callers(start) if self.sampler.notes_modules else None
        whole_key = (key, *map(id, callers.modules), callers.outside) if callers else key
        if (found := self._by_stack.get(whole_key)) is None:
            stack = stacks.stack_of(stacks.users_frames(frame or start))
            if stack and stack[0] not in self._stacks:
                self.sampler.note_novelty()
                self._records.clear()
            if stack:
                self._stacks[stack[0]] = stack
                self._known.clear()
            if nodes.running_node() is None:  # a device's thread runs only while the user's waits
                self.sampler.threads.add(threading.get_ident())
            found = self._by_stack[whole_key] = self._record(stack)
            if callers:
                found.callers = callers
        if frame is None or start is None:
            return found
        if self.sampler.learns_calls:
            self.repeats.learn(start, key[0], found)
        if frame.f_back is None and not (callers or self.repeats.learning):
            self._records[key[0]] = found  # top level: it has no other callers
        return found

    def _record(self, stack: Stack) -> Record:
        record = Record()
        record.span, record.stack = self.span, stack
        if len(self.history.last_made) > _MOST_STACKS:
            self.history.last_made.clear()
        self.history.last_made[stack] = self.span.index
        return record


def _callers(start: FrameType | None) -> Callers:
    modules: list[weakref.ref[Any]] = []
    inside, region = 0, None
    for found in module_calls.running(start):
        if isinstance(found, FrameType):
            inside, region = len(modules), found
        else:
            modules.append(found)
    if region is None:
        return Callers(tuple(modules[::-1]))
    return Callers(tuple(modules[::-1]), len(modules) - inside, stacks.caller(region)[0])

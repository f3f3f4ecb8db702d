"""Backward calls and optimizer steps that have happened, and are not yet in the history.

A step's kernels push gradsan out of the processor's caches, which makes each function that it
calls about ten times as slow. So the calls of a loop that is known to repeat are only logged, and
the log is worked off in one go. Its entries are plain tuples, which take no function to build.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

from gradsan.model.events import Call, Update
from gradsan.model.history import History
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.graph.records import Span
from gradsan.observe.schedule import Schedule
from gradsan.observe.steps import StepCounter
from gradsan.observe.weights.optimizers import Optimizers


class CallLog:
    def __init__(
        self,
        history: History,
        schedule: Schedule,
        optimizers: Optimizers,
        on_update: Callable[[Update], None],
    ) -> None:
        """`on_update` is told of each optimizer step that follows a walked call."""
        self._history = history
        self._schedule = schedule
        self._optimizers = optimizers
        self._on_update = on_update
        self.steps = StepCounter()
        self.cell: int | None = None
        """The cell of a notebook that is running."""
        self.entries: list[tuple[Any, ...]] = []
        """Each is `add_call` or `add_update`, followed by its arguments."""

    def work_off(self) -> None:
        entries = self.entries
        self.entries = []
        for add, *arguments in entries:
            add(*arguments)

    def step_of(self, stack: Stack, accumulates: bool) -> int:
        """Counts a backward call."""
        living_optimizers = list(self._optimizers.numbers.values())
        step = self.steps.step_of(stack, accumulates, living_optimizers)
        self._history.step = max(self._history.step, step)
        return step

    def add_call(self, earlier: Call, span: Span, sequence: int) -> None:
        """`earlier` is a call that came by the same stack, and `span` is what this one ended."""
        span.step = self.step_of(earlier.stack, earlier.accumulates)
        call = Call(
            span.index,
            span.step,
            earlier.stack,
            earlier.accumulates,
            library=earlier.library,
            thread=earlier.thread,
            cell=self.cell,
            top_sequence=sequence,
            sequences=range(sequence, sequence),
        )
        self._history.calls.append(call)
        self._schedule.count(call)

    def add_update(
        self, optimizer: int, code: CodeType, instruction: int, sequence: int, calls_begun: int
    ) -> None:
        history = self._history
        step = self.steps.note_update(optimizer)
        update = Update(optimizer, calls_begun, step, stacks.site_at(code, instruction), sequence)
        history.updates.append(update)
        history.update_count += 1
        history.stepping.add(optimizer)
        if calls_begun != history.begun:  # the program has since gone on to another call
            return
        if not history.calls or history.calls[-1].was_walked:
            self._on_update(update)

"""Decides how closely each part of a run is watched. Nothing else does.

Its schedule picks the steps that are walked, traced and audited. The sampler itself decides how
little can be recorded in the steps between, and how far a trace goes.
"""

from gradsan.model.events import Call
from gradsan.observe.schedule import Schedule
from gradsan.observe.threads import TrainingThreads

TRACE_ALLOWANCE = 4000
"""Tracing goes on past the first steps for so many ops, so a small program is traced whole."""
LARGE_OP = 100
"""What an op on much data takes from the allowance: a program that has those is not small."""
_BACKWARD_CALL = 10
"""What a backward call takes from the allowance."""
MOST_TRACED_OPS = 20_000
"""Between two backward calls."""

BATCH = 36
"""The most backward calls that are only logged, before the log is worked off."""
_MANY_SPANS = 12
"""So many living steps may be a leak. With BATCH, it adds up to the 48 steps that prove one."""
_RUNS_BEFORE_BATCHING = 26
_RECORD_EVERY = 61
"""One step in so many has all its nodes recorded.

It is a prime, so that it also meets a branch that the program takes in every 10th step, say.
"""
_LONGEST_EXACT_FORWARD = 20_000
"""Past so many nodes, a forward pass no longer pays for reading each node's whole stack."""


class Sampler:
    def __init__(self, *, every_step: bool = False, notes_modules: bool = False) -> None:
        self.every_step = every_step
        """Whether all steps are traced and walked."""
        self.notes_modules = notes_modules
        """Whether a node with a whole stack also gets the modules that are running."""
        self.may_batch = not every_step
        self.schedule = Schedule(every_step=every_step)
        self.threads = TrainingThreads()

        # These are read for each node, op or backward call, so they are plain attributes.
        self.whole_stacks = True
        """Whether a node is told apart by its callers too, and not only by its line."""
        self.learns_calls = False
        """Whether calls are compared from step to step, to find those that repeat."""
        self.skips_calls = False
        """Whether a call that repeats may go unrecorded after its first node."""
        self.calls_to_log = 0
        """How many more backward calls may be only logged."""
        self.ops_left = MOST_TRACED_OPS
        self.allowance = TRACE_ALLOWANCE

        self._may_skip_calls = False
        self._most_spans = 0

    def note_novelty(self) -> None:
        """A line has made a node for the first time, or a repeated call has changed its length."""
        self.schedule.note_novelty()
        self.whole_stacks = True
        self.calls_to_log = 0

    def note_change(self, step: int) -> None:
        """The program has made a parameter or an optimizer."""
        if self.schedule.takes_up_change(step):
            self.note_novelty()

    def note_long_forward(self, nodes: int) -> None:
        needs_all_modules = self.every_step and self.notes_modules
        self.whole_stacks = needs_all_modules or nodes < _LONGEST_EXACT_FORWARD
        self.skips_calls = False

    def plan_after(self, call: Call, live_spans: int) -> None:
        """Decides how much is recorded after a call that was not only logged."""
        is_simple = self.threads.is_single and not call.nested
        if not is_simple:
            self.may_batch = False
        self.whole_stacks = self.schedule.walks_after(call)
        self.calls_to_log = self._batch_after(call, live_spans)
        self.learns_calls = is_simple and not (self.every_step or self.threads.device_made_nodes)
        may_leak = self._may_leak(call, live_spans)
        self._may_skip_calls = self.learns_calls and not may_leak

    def _batch_after(self, call: Call, live_spans: int) -> int:
        if not self.may_batch or call.retains or live_spans >= _MANY_SPANS:
            return 0
        runs = self.schedule.runs[call.stack]
        if runs < _RUNS_BEFORE_BATCHING or call.step <= self.schedule.walk_until:
            return 0
        batch = min(BATCH, runs // 3)
        room = self.schedule.calls_before_request(call)
        return batch if room is None else min(batch, room)

    def _may_leak(self, call: Call, live_spans: int) -> bool:
        """A leak is counted by its recorded nodes, so none is skipped while there may be one."""
        if live_spans >= _MANY_SPANS:
            self._most_spans = 0
            return True
        is_growing = live_spans > self._most_spans
        self._most_spans = max(self._most_spans, live_spans)
        are_all_alive = live_spans >= call.index
        return is_growing or are_all_alive

    def forward_begins(self, backward_calls: int) -> None:
        self.skips_calls = self._may_skip_calls and backward_calls % _RECORD_EVERY != 0

    def trace_begins(self) -> None:
        if not self.schedule.runs:  # what came before was the making of the data and the model
            self.allowance = TRACE_ALLOWANCE
        self.ops_left = MOST_TRACED_OPS
        self.calls_to_log = 0
        self.skips_calls = False

    def traces_after(self, call: Call) -> bool:
        """Settles the cost of the ops before the call, and decides about those after it."""
        traced_ops = MOST_TRACED_OPS - self.ops_left
        self.ops_left = MOST_TRACED_OPS
        self.schedule.budget.spend(traced_ops)
        self.allowance -= _BACKWARD_CALL
        if call.index > 0:  # the ops before the first call include the program's set-up
            self.allowance -= traced_ops
        if self.allowance <= 0 and not self.schedule.traces_after(call):
            return False
        self.calls_to_log = 0
        self._may_skip_calls = False
        return True

"""Decides how closely each part of a run is watched. Nothing else does.

The first steps get everything. After them a call's graph is walked when its line has run 6, 12, 24, ... times, and
after anything new. Every other one of those walks is traced too. However long the run is, no more than WALK_EVERY
steps go by without a walk and an audit, or TRACE_EVERY without a trace. The calls between are only logged.
"""

import threading
from collections import Counter

from gradsan.model.events import Call
from gradsan.model.site import Stack
from gradsan.observe.budget import Budget

FIRST_RUNS = 3
WALK_EVERY = 180
"""It takes two audits, and some steps of tracing, to find why a weight has stopped: fewer than 500 steps in all."""
TRACE_EVERY = 420
TRACE_ALLOWANCE = 4000
"""Tracing goes on past the first steps until it has seen this many ops, so that a small program is traced whole."""
LARGE_OP = 100
"""What an op on much data counts as: a program that has those is not small."""
MOST_TRACED_OPS = 20_000
"""Between two backward calls."""
BATCH = 36
"""With _MANY_SPANS, no more than the steps that make a leak, so that none is found later for being logged."""
SETTLED_RUNS = 26
_OPS_PER_CALL = 10
_NAMING_STEPS = 6
_MANY_SPANS = 12
_RECORD_EVERY = 61
_LONGEST_EXACT_FORWARD = 20_000
_MOST_STACKS = 10_000
_FIRST_PAUSE = 8


class Sampler:
    def __init__(self, *, every_step: bool = False, notes_modules: bool = False) -> None:
        self.every_step = every_step
        """Whether all steps are traced and walked."""
        self.notes_modules = notes_modules
        """Whether a node with a whole stack also gets the modules that are running."""
        self.may_batch = not every_step
        self.runs: Counter[Stack] = Counter()
        self.threads: set[int] = set()
        self.has_workers = False
        """Whether a device's thread has made nodes."""

        # The recorders read these on their hot paths.
        self.whole_stacks = True
        """Whether a node is told apart by its callers too."""
        self.skips_calls = False
        """Whether a call that repeats may go unrecorded after its first node."""
        self.learns_calls = False
        self.batch = 0
        """How many more backward calls may be only logged."""
        self.ops_left = MOST_TRACED_OPS

        self.budget = Budget()
        self.allowance = TRACE_ALLOWANCE
        self._is_novel = self._is_walk_due = self._is_trace_due = self._may_skip = False
        self._walk_until = self._trace_until = self._step = self._most_spans = 0
        self._name_until = _NAMING_STEPS
        self._audited = self._changed_at = self._routine_walk = 0
        self._is_audit_due = False
        self._next_change = 0
        self._pause = _FIRST_PAUSE
        self._requested: set[int] = set()
        self._in_step: Counter[Stack] = Counter()
        self._doubted: Counter[Stack] = Counter()

    @property
    def is_single_threaded(self) -> bool:
        """Only then may .grad be read: reading it while another thread sets it crashes."""
        return len(self.threads) <= 1

    @property
    def has_other_thread(self) -> bool:
        """Whether one that has made nodes is still alive."""
        alive = (
            () if self.is_single_threaded else (thread.ident for thread in threading.enumerate())
        )
        return len(self.threads.intersection(alive)) > 1

    def note_novelty(self) -> None:
        """A line has made a node for the first time, or a repeated call has changed its length."""
        self.whole_stacks = self._is_novel = True
        self.batch = 0

    def note_change(self, step: int) -> None:
        """The program has made a parameter or an optimizer. If it keeps doing so, it is looked at less and less."""
        if step >= max(self._next_change, 1):
            self._next_change = step + self._pause
            self._pause = min(2 * self._pause, TRACE_EVERY)
            self._changed_at = step
            self.note_novelty()

    def audit_next(self) -> None:
        """The coming call is walked, and the weights are audited after it."""
        self._is_audit_due = self._is_walk_due = True

    def audits(self, call: Call) -> bool:
        """For a walked call. Audits are frequent after a change, and then thin out to one for each routine walk."""
        if self.runs[call.stack] == 1:
            self._changed_at = call.step
        gap = min(max((call.step - self._changed_at) // 3, 1), WALK_EVERY // 2)
        if call.step < self._audited + gap and not self._is_audit_due:
            return False
        self._audited, self._is_audit_due = call.step, False
        return True

    def note_long_forward(self, nodes: int) -> None:
        self.whole_stacks = nodes < _LONGEST_EXACT_FORWARD or (
            self.every_step and self.notes_modules
        )
        self.skips_calls = False

    def walk_in(self, step: int) -> None:
        self._requested.add(step)

    def trace_after(self, step: int) -> None:
        """The rest of this step and the next are traced and walked."""
        self._trace_until = max(self._trace_until, step + 1)
        self._walk_until = max(self._walk_until, step + 1)

    def count(self, call: Call) -> None:
        """A call that was only logged is past walking, so the next one that is not takes its turn."""
        if len(self.runs) > _MOST_STACKS:
            self.runs.clear()
        runs = self.runs[call.stack] = self.runs[call.stack] + 1
        third, rest = divmod(runs, 3)
        is_doubled = not rest and third > 1 and third & (third - 1) == 0
        is_covered = (
            runs > WALK_EVERY and call.step < 2 * runs
        )  # the routine walks meet a line that runs this often
        if runs < FIRST_RUNS or (is_doubled and not is_covered and self.budget.has_room):
            self._is_walk_due = True
            self._is_trace_due |= runs < FIRST_RUNS or third.bit_length() % 2 == 1

    def walks(self, call: Call) -> bool:
        self.count(call)
        step = call.step
        self._is_walk_due |= step >= max(self._audited, self._routine_walk) + WALK_EVERY
        self._is_trace_due |= (
            self._is_walk_due and step > self._trace_until + TRACE_EVERY - WALK_EVERY
        )
        if self._is_walk_due:
            self._routine_walk = step
            self._walk_until = max(self._walk_until, step + 1)
        if self._is_novel:
            self._name_until = step + _NAMING_STEPS
        if self._is_novel or self._is_trace_due:
            self.trace_after(step)
        self._is_novel = self._is_walk_due = self._is_trace_due = False
        if self._requested and min(self._requested) <= step:
            self._requested = {later for later in self._requested if later > step}
            self._walk_until = max(self._walk_until, step)
        if self.every_step or step > self._walk_until:
            return self.every_step
        if step != self._step:
            self._step = step
            self._in_step.clear()
        self._in_step[call.stack] += 1
        return self._in_step[call.stack] <= FIRST_RUNS

    def doubts(self, call: Call, last: Call) -> bool:
        """Whether it is one of the first from its line to use a forward pass that a call has freed some of, unseen."""
        if last.was_walked or last.retains or not 0 < call.top_sequence < last.sequences.start:
            return False
        self._doubted[call.stack] += 1
        return self._doubted[call.stack] <= FIRST_RUNS

    def names_holders(self, call: Call) -> bool:
        return not call.nested and call.step <= self._name_until

    def plan_ahead(self, call: Call, live_spans: int) -> None:
        """For what follows a call that was not only logged."""
        self.whole_stacks = self._is_ahead(call, self._walk_until) or self.every_step
        self.may_batch &= not call.nested and self.is_single_threaded
        runs = self.runs[call.stack]
        settled = runs >= SETTLED_RUNS and call.step > self._walk_until and not call.retains
        self.batch = (
            min(BATCH, runs // 3) if self.may_batch and settled and live_spans < _MANY_SPANS else 0
        )
        if self._requested:
            self.batch = max(min(self.batch, min(self._requested) - call.step - 1), 0)
        # A leak is counted by its recorded nodes, so all are recorded if there may be one.
        few = live_spans < min(_MANY_SPANS, call.index) and live_spans <= self._most_spans
        self._most_spans = max(self._most_spans, live_spans) if live_spans < _MANY_SPANS else 0
        self.learns_calls = self.is_single_threaded and not (
            call.nested or self.has_workers or self.every_step
        )
        self._may_skip = few and self.learns_calls

    def prepare_trace(self) -> None:
        if not self.runs:  # what came before was the making of the data and the model
            self.allowance = TRACE_ALLOWANCE
        self.ops_left, self.batch, self.skips_calls = MOST_TRACED_OPS, 0, False

    def traces_after(self, call: Call) -> bool:
        self.budget.spend(MOST_TRACED_OPS - self.ops_left)
        self.allowance -= (MOST_TRACED_OPS - self.ops_left) * (call.index > 0) + _OPS_PER_CALL
        self.ops_left = MOST_TRACED_OPS
        again = (
            self._in_step[call.stack] > FIRST_RUNS and call.step == self._step
        )  # an inner loop of grad() calls
        traces = (
            self.every_step
            or self.allowance > 0
            or (self._is_ahead(call, self._trace_until) and not again)
        )
        if traces:
            self.batch, self._may_skip = 0, False
        return traces

    def forward_begins(self, calls: int) -> None:
        self.skips_calls = self._may_skip and calls % _RECORD_EVERY > 0

    def _is_ahead(self, call: Call, until: int) -> bool:
        """Whether more of the steps up to `until` may follow the call."""
        return call.step < until or (call.step == until and len(self.runs) > 1)

"""Which steps are walked, traced and audited.

A backward call's graph is walked:

- in the first three runs of its line;
- in runs 6, 12, 24, 48 and 96, while the budget has room. Every other one of these is traced too;
- after anything new, such as a line that makes its first node;
- when a kind asks for it;
- once in WALK_EVERY steps, however long the run is.

Most checks compare a step with the next, so a walk that falls due covers two steps.
"""

from collections import Counter

from gradsan.model.events import Call
from gradsan.model.site import Stack
from gradsan.model.tables import bound_by_line
from gradsan.observe.budget import Budget

FIRST_RUNS = 3
WALK_EVERY = 180
"""Finding why a weight has stopped takes two audits and a trace, and must take under 500 steps."""
TRACE_EVERY = 420
_NAMING_STEPS = 6
"""For so many steps after anything new, the heap is searched for the variables that hold graphs."""


class Schedule:
    def __init__(self, *, every_step: bool) -> None:
        self.every_step = every_step
        self.budget = Budget()
        self.runs: Counter[Stack] = Counter()
        """How often each backward line has run."""
        self.walk_until = 0
        self._trace_until = 0
        self._name_until = _NAMING_STEPS
        self._requested_steps: set[int] = set()
        self._last_due_walk = 0

        self._is_walk_due = False
        self._is_trace_due = False
        self._is_audit_due = False
        self._has_seen_novelty = False

        self._last_audit = 0
        self._last_change = 0
        self._ignores_changes_until = 1
        self._pause_after_change = 1

        self._walked_step = 0
        self._runs_in_walked_step: Counter[Stack] = Counter()
        self._reuses: Counter[Stack] = Counter()

    def walk_in(self, step: int) -> None:
        self._requested_steps.add(step)

    def trace_after(self, step: int) -> None:
        """The rest of this step and the next are traced and walked."""
        self._trace_until = max(self._trace_until, step + 1)
        self.walk_until = max(self.walk_until, step + 1)

    def audit_next(self) -> None:
        """The coming call is walked, and the weights are audited after it."""
        self._is_audit_due = True
        self._is_walk_due = True

    def note_novelty(self) -> None:
        self._has_seen_novelty = True

    def takes_up_change(self, step: int) -> bool:
        """Whether a new parameter or optimizer is worth a closer look.

        Some programs make one in every step, so the pause between two such looks doubles.
        """
        if step < self._ignores_changes_until:
            return False
        self._last_change = step
        self._ignores_changes_until = step + self._pause_after_change
        self._pause_after_change = min(2 * self._pause_after_change, TRACE_EVERY)
        return True

    def count(self, call: Call) -> None:
        """For every call, also one that has long ended. A walk that falls due goes to the next."""
        bound_by_line(self.runs)
        self.runs[call.stack] += 1
        runs = self.runs[call.stack]
        if runs < FIRST_RUNS:
            self._is_walk_due = True
            self._is_trace_due = True
            return
        doublings = _doublings_since_first_runs(runs)
        # A line that runs in most steps is now served by the routine walks. A rarer one is not.
        meets_routine_walks = runs > WALK_EVERY and call.step < 2 * runs
        if doublings and not meets_routine_walks and self.budget.has_room:
            self._is_walk_due = True
            if doublings % 2 == 0:
                self._is_trace_due = True

    def walks(self, call: Call) -> bool:
        """Asked once for each call that is about to run."""
        self.count(call)
        self._start_what_is_due(call.step)
        if self.every_step:
            return True
        if call.step > self.walk_until:
            return False
        if call.step != self._walked_step:
            self._walked_step = call.step
            self._runs_in_walked_step.clear()
        self._runs_in_walked_step[call.stack] += 1
        return not self._is_in_inner_loop(call)

    def _start_what_is_due(self, step: int) -> None:
        if step >= max(self._last_audit, self._last_due_walk) + WALK_EVERY:
            self._is_walk_due = True
        if self._is_walk_due:
            self._last_due_walk = step
            self.walk_until = max(self.walk_until, step + 1)
            if step + WALK_EVERY > self._trace_until + TRACE_EVERY:  # the next walk is too late
                self._is_trace_due = True
        if self._has_seen_novelty:
            self._name_until = step + _NAMING_STEPS
            self._is_trace_due = True
        if self._is_trace_due:
            self.trace_after(step)
        self._has_seen_novelty = False
        self._is_walk_due = False
        self._is_trace_due = False

        if self._requested_steps and min(self._requested_steps) <= step:
            self._requested_steps = {later for later in self._requested_steps if later > step}
            self.walk_until = max(self.walk_until, step)

    def _is_in_inner_loop(self, call: Call) -> bool:
        """One step may call grad() thousands of times, as for a Jacobian. The first few will do."""
        if call.step != self._walked_step:
            return False
        return self._runs_in_walked_step[call.stack] > FIRST_RUNS

    def walks_to_see_what_is_freed(self, call: Call, previous: Call) -> bool:
        """Whether the call may fail on nodes that the previous call, which was not walked, freed.

        A pass that fails frees more nodes, and these cannot be told from the others afterwards.
        """
        if previous.was_walked or previous.retains:
            return False
        has_only_old_nodes = 0 < call.top_sequence < previous.sequences.start
        if not has_only_old_nodes:
            return False
        self._reuses[call.stack] += 1
        return self._reuses[call.stack] <= FIRST_RUNS

    def audits(self, call: Call) -> bool:
        """For a walked call. Audits are frequent after a change, and then thin out."""
        if self.runs[call.stack] == 1:
            self._last_change = call.step
        gap = (call.step - self._last_change) // 3
        gap = min(max(gap, 1), WALK_EVERY // 2)
        if call.step < self._last_audit + gap and not self._is_audit_due:
            return False
        self._last_audit = call.step
        self._is_audit_due = False
        return True

    def names_holders(self, call: Call) -> bool:
        return not call.nested and call.step <= self._name_until

    def walks_after(self, call: Call) -> bool:
        return self.every_step or self._reaches_past(call, self.walk_until)

    def traces_after(self, call: Call) -> bool:
        if self.every_step:
            return True
        return self._reaches_past(call, self._trace_until) and not self._is_in_inner_loop(call)

    def calls_before_request(self, call: Call) -> int | None:
        """How many calls are sure to come before a step that a kind has asked for."""
        if not self._requested_steps:
            return None
        return max(min(self._requested_steps) - call.step - 1, 0)

    def _reaches_past(self, call: Call, last_step: int) -> bool:
        """Whether another call may come by the end of `last_step`."""
        if call.step == last_step:
            return len(self.runs) > 1  # a program with one backward line has one call in a step
        return call.step < last_step


def _doublings_since_first_runs(runs: int) -> int:
    """1 for the 6th run, 2 for the 12th, 3 for the 24th and so on. 0 for the runs between."""
    multiple, remainder = divmod(runs, FIRST_RUNS)
    if remainder or multiple.bit_count() != 1:
        return 0
    return multiple.bit_length() - 1

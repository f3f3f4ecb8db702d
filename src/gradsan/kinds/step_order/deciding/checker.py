"""Runs the checks on each optimizer, and asks for the extra steps that they need to look at."""

from collections import defaultdict
from collections.abc import Iterable

from gradsan.kinds.interface import Context
from gradsan.kinds.step_order.deciding.foreign import ForeignGradients
from gradsan.kinds.step_order.deciding.grads import BY_HAND, Cycle, GradTracker
from gradsan.kinds.step_order.deciding.missing_calls import (
    LONGEST_ACCUMULATION,
    MissingStep,
    MissingStepChecker,
)
from gradsan.kinds.step_order.deciding.tally import OrderFault, Tally
from gradsan.model.events import Call, HandUpdate, Update
from gradsan.model.site import innermost
from gradsan.model.tables import bound_by_tensor

# Looking at a step slows it, so the extra steps have a budget, which grows slowly with the run.
_FIRST_EXTRA_STEPS = 150
_STEPS_PER_EXTRA_STEP = 50


class OrderChecker:
    def __init__(self) -> None:
        self.grads = GradTracker()
        self._foreign = ForeignGradients()
        self._tallies: defaultdict[int, Tally] = defaultdict(Tally)
        self._step_checkers: dict[int, MissingStepChecker] = {}
        self._extra_steps: set[int] = set()

    def call_ends(self, call: Call, seen: Context) -> list[MissingStep]:
        filled = self.grads.call_ends(call, seen)
        self._foreign.look_at_graph(call, seen)
        self._ask_for_next_step(filled, call.step, seen)
        if call.is_scaled:  # it is the GradScaler that decides whether to step
            return []
        results = []
        for optimizer in filled - seen.history.stepping - {BY_HAND}:
            discarded = len(self.grads.discarded[optimizer])
            results.append(self._step_checker(optimizer).never_steps(call, discarded, seen))
        for optimizer in filled:
            results.append(self._step_checker(optimizer).no_longer_steps(call, seen))
        return [missing for missing in results if missing]

    def updated(self, event: Update | HandUpdate, seen: Context) -> OrderFault | None:
        cycle = self._cycle_ended_by(event, seen)
        if cycle is None:
            return None
        optimizer = cycle.update.optimizer
        self._step_checker(optimizer).note_step(cycle)
        tally = self._tallies[optimizer]
        if tally.is_reported:
            return None
        foreign_call, may_be_foreign = self._foreign.find(cycle, self.grads.followed_by)
        fault = tally.add(cycle, seen.history, is_suspect=may_be_foreign)
        if fault is None and foreign_call:
            fault = OrderFault("foreign gradient", cycle, other_call=foreign_call)
        tally.is_reported = fault is not None
        if tally.is_suspect:
            self._ask_for_next_step([optimizer], cycle.update.step, seen)
        return fault

    def late_faults(self) -> list[OrderFault]:
        """The faults that show in the answers which a GPU has given since the last step."""
        faults = []
        for tally in self._tallies.values():
            if tally.is_reported:
                continue
            fault = tally.never_cleared()
            if fault:
                tally.is_reported = True
                faults.append(fault)
        return faults

    def _cycle_ended_by(self, event: Update | HandUpdate, seen: Context) -> Cycle | None:
        if isinstance(event, HandUpdate):
            update = Update(BY_HAND, event.before, seen.history.step, innermost(event.stack))
            return self.grads.updated_by_hand(event.leaf, update)
        if event.before == 0:
            self._tallies[event.optimizer].stepped_before_backward = True
        return self.grads.updated(event, seen)

    def _step_checker(self, optimizer: int) -> MissingStepChecker:
        if optimizer not in self._step_checkers:
            bound_by_tensor(self._step_checkers)
            bound_by_tensor(self._tallies)
            self._step_checkers[optimizer] = MissingStepChecker(optimizer)
        return self._step_checkers[optimizer]

    def _ask_for_next_step(self, optimizers: Iterable[int], step: int, seen: Context) -> None:
        """The order of calls shows only in steps that are looked at one after another."""
        needs_trace = False
        needs_walk = False
        for optimizer in optimizers:
            tally = self._tallies[optimizer]
            waited_in_vain = not tally.steps and len(self._extra_steps) >= LONGEST_ACCUMULATION
            if tally.is_reported or waited_in_vain:
                continue
            only_discards = self.grads.discarded[optimizer] and not tally.sound_steps
            if tally.is_suspect or only_discards:
                needs_trace = True
            if tally.steps < 2 and optimizer != BY_HAND:
                needs_walk = True
        if len(self._extra_steps) >= _FIRST_EXTRA_STEPS + step // _STEPS_PER_EXTRA_STEP:
            return
        if needs_trace:
            self._extra_steps.add(step)
            seen.trace_next()
        elif needs_walk:
            self._extra_steps.add(step)
            seen.walk_in(step + 1)

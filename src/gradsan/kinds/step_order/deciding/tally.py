"""Counts what went wrong in the steps of one optimizer, until there is enough to report."""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from gradsan.kinds.step_order.deciding.grads import Cycle, DiscardedGradient
from gradsan.model.events import Call
from gradsan.model.history import History

ENOUGH_UPDATES = 3
_EMPTY_STEPS_IN_A_ROW = 24
"""After sound steps, fewer empty ones in a row may be batches that are skipped on purpose."""

Problem = Literal[
    "never cleared",
    "always empty",
    "became empty",
    "step before backward",
    "lost micro-batches",
    "foreign gradient",
]


@dataclass
class OrderFault:
    problem: Problem
    cycle: Cycle
    discarded: list[DiscardedGradient] = field(default_factory=list)
    """The gradients of the lost micro-batches."""
    other_call: Call | None = None
    """The call that left the foreign gradient."""


class Tally:
    def __init__(self) -> None:
        self.steps = 0
        self.sound_steps = 0
        self.is_suspect = False
        """Whether the last step looked wrong, so that the next should be traced."""
        self.is_reported = False
        self.stepped_before_backward = False

        self._empty_steps = 0
        self._empty_in_a_row = 0
        self._lost_per_step: list[int] = []
        self._uncleared_steps = 0
        self._unconfirmed: deque[Cycle] = deque()
        """Steps that may have followed old gradients, until a GPU says whether those were zero."""
        self._clears_through_data = False
        """Whether the GPU's latest such answer was that they were."""

    def add(self, cycle: Cycle, history: History, *, is_suspect: bool) -> OrderFault | None:
        """Counts a step, and gives the fault if it completes the evidence for one."""
        unused = [gradient for gradient in cycle.discarded if not gradient.used_by_other_optimizer]
        lost = _lost_micro_batches(cycle, unused, history)
        if cycle.carried:
            self._unconfirmed.append(cycle)
        never_cleared = self.never_cleared()

        self.steps += 1
        missed_its_gradient = cycle.is_empty and bool(unused)
        if missed_its_gradient:
            self._empty_steps += 1
        if missed_its_gradient and _is_wasted(cycle, unused, history):
            self._empty_in_a_row += 1
        else:
            self._empty_in_a_row = 0
        if cycle.is_complete and not cycle.is_empty:
            self._lost_per_step.append(len(lost))
        self.is_suspect = is_suspect or self._looks_wrong(cycle, lost)
        if not cycle.is_empty and not self.is_suspect:
            self.sound_steps += 1

        if never_cleared:
            return never_cleared
        if missed_its_gradient and not self.sound_steps:
            # The very first step of a loop that steps too early has no gradient to miss.
            if self.stepped_before_backward and self._empty_steps >= ENOUGH_UPDATES - 1:
                return OrderFault("step before backward", cycle)
            if self._empty_steps >= ENOUGH_UPDATES:
                return OrderFault("always empty", cycle)
        if self._empty_in_a_row >= _EMPTY_STEPS_IN_A_ROW:
            return OrderFault("became empty", cycle)
        if lost and self._always_loses(len(lost)):
            return OrderFault("lost micro-batches", cycle, lost)
        return None

    def never_cleared(self) -> OrderFault | None:
        """Counts the steps that followed old gradients, as far as a GPU has confirmed them."""
        while self._unconfirmed:
            reply = self._unconfirmed[0].carried_is_nonzero
            if reply is None or reply.value is None:
                break
            cycle = self._unconfirmed.popleft()
            self._clears_through_data = not reply.value
            if reply.value:
                self._uncleared_steps += 1
            if self._uncleared_steps >= ENOUGH_UPDATES - 1:  # the first step has no old gradient
                return OrderFault("never cleared", cycle)
        return None

    def _looks_wrong(self, cycle: Cycle, lost: list[DiscardedGradient]) -> bool:
        if cycle.carried and not self._clears_through_data:
            return True
        if lost and all(self._lost_per_step):
            return True
        if self.sound_steps:
            return self._empty_in_a_row > 0
        return cycle.is_empty and self.steps <= 2 * ENOUGH_UPDATES

    def _always_loses(self, gradients: int) -> bool:
        has_enough_steps = len(self._lost_per_step) >= ENOUGH_UPDATES
        return has_enough_steps and set(self._lost_per_step) == {gradients}


def _is_wasted(cycle: Cycle, unused: list[DiscardedGradient], history: History) -> bool:
    """Whether an empty step follows a gradient that nothing has used, not even the program."""
    last_read = history.ledger.last("read", cycle.leaves)
    if all(last_read > gradient.call.index for gradient in unused):
        return False
    # One of several optimizers may be held still on purpose.
    return len(history.stepped_since(cycle.update.step - _EMPTY_STEPS_IN_A_ROW)) == 1


def _lost_micro_batches(
    cycle: Cycle, unused: list[DiscardedGradient], history: History
) -> list[DiscardedGradient]:
    """The unused gradients that came from the same line as those which the step followed."""
    if not cycle.calls:
        return []
    if history.ledger.last("replaced", cycle.leaves) > cycle.calls[-1].index:
        return []  # the program has added them up elsewhere, as per-sample clipping does
    lines = {call.stack for call in cycle.calls}
    lost = []
    for gradient in unused:
        call = gradient.call
        if call in cycle.calls:  # it was cleared for some layers only, to hold those still
            continue
        if call.stack in lines and call.traced and not gradient.was_read:
            lost.append(gradient)
    return lost

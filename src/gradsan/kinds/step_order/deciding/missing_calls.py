"""Notices an optimizer that does not step, and one that steps without any backward call."""

from dataclasses import dataclass
from itertools import pairwise

from gradsan.kinds.common.optimizers import updates_of
from gradsan.kinds.interface import Context
from gradsan.kinds.step_order.deciding.grads import BY_HAND, Cycle
from gradsan.kinds.step_order.deciding.tally import ENOUGH_UPDATES
from gradsan.model.events import Call, Update
from gradsan.model.history import History
from gradsan.model.site import Stack

LONGEST_ACCUMULATION = 48
"""For so many steps, gradients that are neither used nor cleared may be accumulated on purpose."""
_LONGEST_TURN = 12
"""For so many steps, one of several optimizers may be waiting for its turn."""
_STEPS_WITHOUT_BACKWARD = 8


@dataclass
class MissingStep:
    """Backward calls fill the gradients of these leaves, and nothing updates them."""

    optimizer: int
    call: Call
    leaves: set[int]
    last_update: Update | None = None

    def is_disproved(self, seen: Context) -> bool:
        """Whether the leaves have since been updated, or their gradients read."""
        if self.optimizer in seen.history.stepped_since(self.call.step):
            return True
        if seen.history.ledger.last("read", self.leaves) > self.call.index:
            return True
        states = seen.leaves()
        for leaf in self.leaves & states.keys():
            if states[leaf].has_moved and states[leaf].still_since > self.call.step:
                return True
        return False


class MissingStepChecker:
    """Watches one optimizer, after each backward call that fills its gradients."""

    def __init__(self, optimizer: int) -> None:
        self._optimizer = optimizer
        self._last_step_after: dict[Stack, Update] = {}
        """For each line that calls backward, the last step that followed its gradient."""
        self._examined_for: int | None = None
        """The step in which the weights stopped, for the last standstill that was examined."""
        self._traced_for: int | None = None

    def note_step(self, cycle: Cycle) -> None:
        if cycle.calls:
            self._last_step_after[cycle.calls[-1].stack] = cycle.update

    def never_steps(self, call: Call, discarded: int, seen: Context) -> MissingStep | None:
        """For an optimizer with no step so far, which has lost `discarded` gradients unused."""
        history = seen.history
        if self._examined_for is not None or not self._is_overdue(call, discarded, history):
            return None
        self._examined_for = 0
        states = seen.leaves()
        leaves = set()
        for leaf, state in states.items():
            if self._optimizer in state.optimizers and leaf in (call.leaves or ()):
                leaves.add(leaf)
        may_have_changed = any(states[leaf].changed is not False for leaf in leaves)
        if may_have_changed or history.ledger.last("read", leaves):
            return None  # the optimizer only clears gradients that the program uses itself
        if history.stepping and _are_copies(leaves, history):
            return None  # beside a network that trains, a copy may be a target or a teacher
        return MissingStep(self._optimizer, call, leaves)

    def _is_overdue(self, call: Call, discarded: int, history: History) -> bool:
        built = history.optimizers.get(self._optimizer)
        age = call.step - built.step if built else 0
        if age >= LONGEST_ACCUMULATION:
            return True
        if discarded < ENOUGH_UPDATES - 1:
            return False
        is_only_optimizer = not history.stepping and len(history.optimizers) == 1
        return is_only_optimizer or age >= _LONGEST_TURN

    def no_longer_steps(self, call: Call, seen: Context) -> MissingStep | None:
        """The very call that the optimizer's steps used to follow goes on, and nothing learns."""
        last = self._last_step_after.get(call.stack)
        if last is None or not self._has_paused_too_long(call, last, seen.history):
            return None
        states = seen.leaves()
        if any(state.moved for state in states.values()):
            return None
        stops = [state.still_since for state in states.values() if state.has_moved]
        stopped_in = max(stops, default=0)
        if not stopped_in or self._examined_for == stopped_in:
            return None
        if not call.traced and self._traced_for != stopped_in:
            self._traced_for = stopped_in
            seen.trace_next()  # to see whether the program uses the gradients itself
            return None
        self._examined_for = stopped_in
        leaves = set()
        for leaf in call.leaves or ():
            if leaf in states and states[leaf].has_moved:
                leaves.add(leaf)
        if seen.history.ledger.last("read", leaves) >= call.index:
            return None
        return MissingStep(self._optimizer, call, leaves, last)

    def _has_paused_too_long(self, call: Call, last: Update, history: History) -> bool:
        if call.step < last.step + LONGEST_ACCUMULATION:
            return False
        if self._optimizer == BY_HAND:
            return True
        steps = [update.step for update in updates_of(self._optimizer, history)]
        if not steps:
            steps = [last.step]
        pauses = [later - earlier for earlier, later in pairwise(steps)]
        longest_pause = max(pauses, default=steps[0])
        return call.step >= steps[-1] + max(3 * longest_pause, LONGEST_ACCUMULATION)


def _are_copies(leaves: set[int], history: History) -> bool:
    """Whether the values of all these leaves were copied or loaded from elsewhere."""
    for leaf in leaves:
        made = history.parameters.get(leaf)
        if made is None or not made.is_copy:
            return False
    return True


def steps_change_nothing(seen: Context) -> bool | None:
    """Whether the steps before any backward call leave the weights as they are. None if unknown.

    A program may set the gradients itself, or train without any.
    """
    updates = seen.history.update_count
    if updates.bit_count() > 1:  # look only at updates 1, 2, 4, 8 and so on
        return None
    leaves = [leaf for leaf in seen.leaves().values() if leaf.requires_grad]
    if any(leaf.changed or leaf.has_gradient for leaf in leaves):
        return False
    if not leaves or updates < _STEPS_WITHOUT_BACKWARD:
        return None
    if any(leaf.changed is None or leaf.has_gradient is None for leaf in leaves):
        return None
    return True

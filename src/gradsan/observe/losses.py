"""Notices a loss that is not finite, while its graph may still show why."""

from gradsan._torch.nodes import is_finite_loss
from gradsan.observe.graph.backward import Backward
from gradsan.observe.schedule import WALK_EVERY, Schedule

_FIRST_LOOKS = 10


class LossWatch:
    """A program may meet and skip a bad batch every few steps, so the closer looks are rationed."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._last_bad_step = -1
        self._looks = 0
        self._bad_losses = 0
        """Since the last closer look."""
        self.awaits_recovery = False

    def check(self, backward: Backward) -> None:
        step = backward.call.step
        outputs = backward.request.outputs
        if not outputs or is_finite_loss(outputs[0]):
            self._note_finite_loss(step)
            return
        self._bad_losses += 1
        is_new = step > self._last_bad_step + 1
        if is_new and self._looks < _FIRST_LOOKS + step // WALK_EVERY:
            self._looks += 1
            self._bad_losses = 1
            self.awaits_recovery = True
            backward.has_new_bad_loss = True
        self._last_bad_step = step
        is_power_of_two = self._bad_losses.bit_count() == 1
        if is_power_of_two:
            self._schedule.audit_next()

    def _note_finite_loss(self, step: int) -> None:
        """The program may have loaded a checkpoint, after which its weights are sound again."""
        if self.awaits_recovery and step > self._last_bad_step:
            self.awaits_recovery = False
            self._schedule.audit_next()

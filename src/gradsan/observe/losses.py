"""Notices a loss that is not finite, while its graph may still show why."""

from gradsan._torch.nodes import is_finite_loss
from gradsan.observe.graph.backward import Backward
from gradsan.observe.sampler import WALK_EVERY, Sampler

_FIRST_LOOKS = 10


class LossWatch:
    """A program may meet and skip a bad batch every few steps, so the closer looks are rationed."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._last_step = -1
        self._looks = 0
        self._bad_losses = 0
        self.awaits_recovery = False

    def check(self, backward: Backward) -> None:
        step = backward.call.step
        if all(map(is_finite_loss, backward.request.outputs[:1])):
            if (
                self.awaits_recovery and step > self._last_step
            ):  # the program may have gone back to a checkpoint
                self.awaits_recovery = False
                self._sampler.audit_next()
            return
        self._bad_losses += 1
        if step > self._last_step + 1 and self._looks < _FIRST_LOOKS + step // WALK_EVERY:
            self._looks += 1
            self._bad_losses = 1
            self.awaits_recovery = backward.has_new_bad_loss = True
        self._last_step = step
        if self._bad_losses.bit_count() == 1:
            self._sampler.audit_next()

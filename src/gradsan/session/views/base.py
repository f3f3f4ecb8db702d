"""What the views share: the session, a count of steps, and stopping the program when asked."""

from collections.abc import Iterable
from typing import cast

from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Call
from gradsan.session.context import LiveContext
from gradsan.session.session import Session

_EVERY_STEP_UNTIL = 10
_LONGEST_ACCUMULATION = 256


def next_sample(step: int) -> int:
    return step + 1 if step < _EVERY_STEP_UNTIL else step + step // 4


class View(Detector):
    """It uses the hooks of a detector, and gives no verdicts."""

    every_call = True

    def __init__(self, most_steps: int | None) -> None:
        self.most_steps = most_steps
        self.has_stopped = False
        self.step = 0
        """A view's step lasts until the update, however many batches are accumulated for it."""
        self.batches = 0
        """How many that step has had so far. The session counts each as a step."""
        self._last: Call | None = None
        self._updates_before = 0

    def join(self, session: Session) -> None:
        """Before the session starts."""
        self.session = session

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if call.nested:
            return ()
        self._count(call)
        self.has_stopped = self.most_steps is not None and self.step > self.most_steps
        self.begins(call, cast(LiveContext, seen))
        if self.has_stopped:
            self.session.log.publish("stopped", after=self.most_steps)
            self.session.conclude("cut short")
            self.session.recorder.active = False
            raise SystemExit(0)
        return ()

    def _count(self, call: Call) -> None:
        last = self._last
        self._last = call
        if last and call.step <= last.step:
            return
        if last and self._is_accumulating(last):
            self.batches += 1
        else:
            self.step += 1
            self.batches = 1
            self._updates_before = self.session.history.update_count

    def _is_accumulating(self, last: Call) -> bool:
        history = self.session.history
        if not history.optimizers or history.update_count > self._updates_before:
            return False
        # Gradients that were cleared end a step too: a GradScaler may have skipped its update.
        return not self._were_cleared(last) and self.batches < _LONGEST_ACCUMULATION

    def _were_cleared(self, call: Call) -> bool:
        recorder = self.session.recorder
        leaves = self.session.history.leaves_of(call)
        held = recorder.optimizers.parameters()
        filled = [weight for key, weight in held.items() if key in leaves]
        if not filled:
            return False
        return not recorder.gradients.is_nonzero(filled, unreadable=True, wait=True).value

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if not call.nested:
            self.ends(call, cast(LiveContext, seen))
        return ()

    def begins(self, call: Call, seen: LiveContext) -> None:
        raise NotImplementedError

    def ends(self, call: Call, seen: LiveContext) -> None:
        raise NotImplementedError

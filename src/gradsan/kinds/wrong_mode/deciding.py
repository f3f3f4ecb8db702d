"""Whether a mode is a leftover or a choice."""

from collections import Counter

from gradsan.model.events import Update
from gradsan.model.probed import CallInEvalMode, DropoutInEvalMode
from gradsan.model.site import Stack

ENOUGH_UPDATES = 3
_MOST_CALLS = 64
"""So many calls in eval mode, without enough updates, are taken to be for something else."""


def is_intended(dropout: DropoutInEvalMode) -> bool:
    """An argument `training=True` says what its author means."""
    return dropout.cause == "asked"


def _is_left_over(event: CallInEvalMode) -> bool:
    """Whether eval mode is left from a validation. A new phase may begin with eval() on purpose."""
    mode = event.mode
    call = event.call
    if not event.layers or not mode.stack:
        return False
    if mode.validated.isdisjoint(call.leaves or ()):
        return False
    if call.stack in mode.trained_by:
        return True
    # A function that validates now and then may also run before the first step.
    callers = {(site.file, site.function) for site in call.stack}
    has_returned = (mode.stack[0].file, mode.stack[0].function) not in callers
    return mode.was_uniform and mode.recurs and has_returned


class EvalUpdates:
    def __init__(self) -> None:
        self.pending: list[CallInEvalMode] = []
        """The last backward call, once for each model that it found in eval mode."""
        # By the line that switched to eval mode.
        self._calls: Counter[Stack] = Counter()
        self._updates: Counter[Stack] = Counter()

    def note_call(self, event: CallInEvalMode) -> bool:
        """Gives whether the steps that follow would help to decide."""
        line = event.mode.stack[:1]
        if not _is_left_over(event) or self._updates[line] >= ENOUGH_UPDATES:
            return False
        self.pending = [other for other in self.pending if other.call is event.call]
        self.pending.append(event)
        self._calls[line] += 1
        return self._calls[line] < _MOST_CALLS

    def note_update(self, update: Update, held: set[int]) -> list[CallInEvalMode]:
        """Gives the calls that have now led to enough updates of the leaves `held`.

        A backward call alone proves nothing: a saliency map makes one too, but steps no weight.
        """
        confirmed = []
        for event in list(self.pending):
            if event.call.index + 1 != update.before:
                continue
            if not held.intersection(event.mode.leaves, event.call.leaves or ()):
                continue
            self.pending.remove(event)
            line = event.mode.stack[:1]
            self._updates[line] += 1
            if self._updates[line] == ENOUGH_UPDATES:
                confirmed.append(event)
        return confirmed

"""Whether a mode is a leftover or a choice."""

from collections import Counter

from gradsan.model.events import Update
from gradsan.model.probed import CallInEvalMode, DropoutInEvalMode
from gradsan.model.site import Stack

ENOUGH_UPDATES = 3
_MOST_CALLS = 64
"""After this many calls in eval mode without enough updates, they are taken to be for something else."""


def is_unmeant(dropout: DropoutInEvalMode) -> bool:
    """An argument `training=True` says what its author means."""
    return dropout.way != "asked"


def _is_left_over(event: CallInEvalMode) -> bool:
    """A new phase, such as a linear probe or PPO after fine-tuning, may well begin with eval()."""
    mode, call = event.mode, event.call
    if not (event.layers and mode.stack) or mode.validated.isdisjoint(call.leaves or ()):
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
        self._calls: Counter[Stack] = Counter()
        self._updates: Counter[Stack] = Counter()
        """Both by the line that switched to eval mode."""

    def note_call(self, event: CallInEvalMode) -> bool:
        """Whether the steps that follow would help to decide."""
        line = event.mode.stack[:1]
        if not _is_left_over(event) or self._updates[line] >= ENOUGH_UPDATES:
            return False
        self.pending = [other for other in self.pending if other.call is event.call]
        self.pending.append(event)
        self._calls[line] += 1
        return self._calls[line] < _MOST_CALLS

    def note_update(self, update: Update, held: set[int]) -> list[CallInEvalMode]:
        """`held` are the optimizer's leaves. An attack or a saliency map also calls backward, but steps no weight."""
        found = []
        for event in list(self.pending):
            if event.call.index + 1 == update.before and held & event.mode.leaves & (
                event.call.leaves or frozenset()
            ):
                self.pending.remove(event)
                line = event.mode.stack[:1]
                self._updates[line] += 1
                if self._updates[line] == ENOUGH_UPDATES:
                    found.append(event)
        return found

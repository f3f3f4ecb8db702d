"""Which frozen weights move in steps that gave them no gradient."""

from collections import Counter, deque
from typing import NamedTuple

from gradsan.kinds.common.optimizers import updates_of
from gradsan.model.events import Update
from gradsan.model.history import History
from gradsan.model.leaves import Reply
from gradsan.model.probed import FrozenStep

ENOUGH_UPDATES = 2


class Drift(NamedTuple):
    leaves: frozenset[int]
    update: Update


class FrozenSteps:
    def __init__(self) -> None:
        self._waiting: deque[tuple[int, Reply]] = deque()
        """Leaves, each with whether a step moved it. A GPU answers some steps later."""
        self._moves: Counter[int] = Counter()
        self._reported: set[int] = set()
        self.is_undecided = False

    def note(self, step: FrozenStep, history: History) -> Drift | None:
        updates = updates_of(step.optimizer, history)
        if len(updates) < 2:
            return None
        unreported = step.moved.keys() - self._reported
        for leaf in _without_new_gradient(unreported, updates[-2], history):
            self._waiting.append((leaf, step.moved[leaf]))
        moved = self._take_answers() - self._reported
        drifting = {leaf for leaf in moved if self._moves[leaf] >= ENOUGH_UPDATES}
        self.is_undecided = drifting != moved
        if not drifting:
            return None
        self._reported |= drifting
        return Drift(frozenset(drifting), updates[-1])

    def _take_answers(self) -> set[int]:
        """Counts the answers that have arrived, and gives the leaves that have moved."""
        moved = set()
        while self._waiting:
            leaf, reply = self._waiting[0]
            if reply.value is None:
                break
            self._waiting.popleft()
            if reply.value:
                self._moves[leaf] += 1
                moved.add(leaf)
        return moved


def _without_new_gradient(leaves: set[int], previous: Update, history: History) -> set[int]:
    """Leaves out those whose .grad was filled or replaced since the previous step.

    A weight may be frozen after its own backward call, so that a second loss passes it by.
    """
    unfilled = set(leaves)
    for call in history.calls:
        if call.index >= previous.before:
            unfilled -= history.leaves_of(call)
    return {leaf for leaf in unfilled if history.ledger.last("replaced", [leaf]) <= previous.before}

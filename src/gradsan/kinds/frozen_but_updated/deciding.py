"""Which frozen weights move in steps that gave them no gradient."""

from collections import Counter, deque
from typing import NamedTuple

from gradsan.model.events import Update
from gradsan.model.history import History
from gradsan.model.leaves import Reply
from gradsan.model.probed import FrozenStep

ENOUGH_UPDATES = 2
_MOST_WAITING = 256


class Drift(NamedTuple):
    leaves: frozenset[int]
    update: Update


class FrozenSteps:
    def __init__(self) -> None:
        self._waiting: deque[tuple[int, Reply]] = deque(maxlen=_MOST_WAITING)
        """A GPU's answers arrive some steps later."""
        self._moves: Counter[int] = Counter()
        self._reported: set[int] = set()
        self.is_in_doubt = False

    def note(self, step: FrozenStep, history: History) -> Drift | None:
        updates = [update for update in history.updates if update.optimizer == step.optimizer]
        if len(updates) < 2:
            return None
        # A weight may be frozen between its own backward call and the step, so that a second loss passes it by.
        calls = [call for call in history.calls if call.index >= updates[-2].before]
        filled = {leaf for call in calls for leaf in history.leaves_of(call)}
        asked = step.moved.keys() - self._reported
        asked = {
            leaf
            for leaf in asked - filled
            if history.ledger.last("replaced", [leaf]) <= updates[-2].before
        }
        self._waiting.extend((leaf, step.moved[leaf]) for leaf in asked)
        moved = set()
        while self._waiting and self._waiting[0][1].value is not None:
            leaf, reply = self._waiting.popleft()
            if reply.value:
                self._moves[leaf] += 1
                moved.add(leaf)
        drifting = {leaf for leaf in moved - self._reported if self._moves[leaf] >= ENOUGH_UPDATES}
        self.is_in_doubt = bool(moved - drifting - self._reported)
        self._reported |= drifting
        return Drift(frozenset(drifting), updates[-1]) if drifting else None

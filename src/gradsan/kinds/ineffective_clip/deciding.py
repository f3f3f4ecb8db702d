"""Whether each line that clips does so between a backward call and the update that follows it."""

from dataclasses import dataclass
from typing import Literal

from gradsan.model.events import Call, Update
from gradsan.model.history import History
from gradsan.model.probed import Clip
from gradsan.model.site import Stack

ENOUGH_UPDATES = 3
_ONLY_MEASURES = 1e6
"""A limit from here on is there to read the norm."""
_LARGEST_UNSCALED_LIMIT = 100
"""A larger one may have been multiplied by the scale on purpose."""
_MOST_LINES = 64
Problem = Literal["too early", "too late", "used up", "scaled"]


@dataclass
class Line:
    """One way to a clip."""

    clip: Clip
    stepped: frozenset[int] = frozenset()
    """The optimizers that had stepped since the last backward call, when it last ran."""
    misses: int = 0
    """For how many updates in a row it was of no use."""
    was_judged: bool = False

    @property
    def is_in_doubt(self) -> bool:
        """Whether more updates are needed to judge it."""
        looks_idle = bool(self.stepped) or not self.clip.with_gradient
        return 0 < self.misses < ENOUGH_UPDATES or (looks_idle and not self.was_judged)


@dataclass
class Miss:
    line: Line
    clip: Clip
    problem: Problem
    call: Call
    update: Update

    def is_disproved(self, seen: object) -> bool:
        return not self.line.misses


class Clips:
    def __init__(self) -> None:
        self.latest: dict[Stack, Line] = {}

    @property
    def is_in_doubt(self) -> bool:
        return any(line.is_in_doubt for line in self.latest.values())

    def note(self, clip: Clip, history: History) -> None:
        if clip.limit is not None and clip.limit >= _ONLY_MEASURES:
            return
        if clip.stack in self.latest or len(self.latest) < _MOST_LINES:
            line = self.latest.setdefault(clip.stack, Line(clip))
            line.clip = clip
            line.stepped = frozenset(
                update.optimizer for update in history.updates_since(clip.before - 1)
            )

    def review(self, update: Update, held: set[int], history: History) -> list[Miss]:
        """`held` are the leaves of the optimizer that has just stepped. Gives the lines that have now missed enough."""
        if not history.calls:
            return []
        call = history.calls[-1]
        followed = held & (call.leaves or frozenset())
        earlier = [
            one.before
            for one in history.updates
            if one.optimizer == update.optimizer and one is not update
        ]
        began = earlier[-1] if earlier else 0
        lines = [line for line in self.latest.values() if line.clip.before >= began]
        lines = [
            line
            for line in lines
            if line.clip.leaves & followed or (line.clip.is_used_up and followed)
        ]
        problems = [_problem(line, update, followed, history) for line in lines]
        is_clipped = False
        for line, problem in zip(lines, problems, strict=True):
            line.was_judged = True
            if problem is None and line.clip.before == update.before:
                line.misses, is_clipped = 0, True
        found = []
        for line, problem in zip(lines, problems, strict=True):
            if problem == "scaled" or (problem and not is_clipped):
                line.misses += 1
                if line.misses == ENOUGH_UPDATES:
                    found.append(Miss(line, line.clip, problem, call, update))
        return found


def _problem(line: Line, update: Update, followed: set[int], history: History) -> Problem | None:
    clip = line.clip
    if clip.is_used_up:
        return "used up"
    if clip.before < update.before:
        if not clip.with_gradient & followed:
            return "too early"
        if update.optimizer in line.stepped:
            return "too late"
        return None  # it clipped a part of a sum of gradients
    is_scaled = (
        clip.is_scale_large and clip.is_scale_large.value and update.optimizer not in clip.unscaled
    )
    is_unscaled_later = history.ledger.last("unscaled", followed) == update.before
    is_plain_limit = clip.limit is not None and clip.limit <= _LARGEST_UNSCALED_LIMIT
    return "scaled" if is_scaled and is_unscaled_later and is_plain_limit else None

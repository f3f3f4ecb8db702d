"""Whether each line that clips does so between a backward call and the update that follows it."""

from dataclasses import dataclass
from typing import Literal

from gradsan.kinds.common.optimizers import updates_of
from gradsan.model.events import Call, Update
from gradsan.model.history import History
from gradsan.model.probed import Clip
from gradsan.model.site import Stack
from gradsan.model.tables import bound_by_line

ENOUGH_UPDATES = 3
_ONLY_MEASURES = 1e6
"""A clip with so large a limit is only there to read the norm."""
_LARGEST_UNSCALED_LIMIT = 100
"""A larger limit may have been multiplied by the GradScaler's scale on purpose."""
Problem = Literal["too early", "too late", "used up", "scaled"]


@dataclass
class ClipLine:
    """One line that clips, as reached through one chain of callers."""

    clip: Clip
    """The last time that it ran."""
    stepped: frozenset[int] = frozenset()
    """The optimizers that had by then stepped since the last backward call."""
    misses: int = 0
    """For how many updates in a row it was of no use."""
    was_judged: bool = False

    @property
    def is_undecided(self) -> bool:
        """Whether more updates are needed to judge it."""
        if 0 < self.misses < ENOUGH_UPDATES:
            return True
        looks_useless = bool(self.stepped) or not self.clip.with_gradient
        return looks_useless and not self.was_judged


@dataclass
class UselessClip:
    line: ClipLine
    clip: Clip
    problem: Problem
    call: Call
    update: Update

    def is_disproved(self, seen: object) -> bool:
        return not self.line.misses


class Clips:
    def __init__(self) -> None:
        self.lines: dict[Stack, ClipLine] = {}

    @property
    def is_undecided(self) -> bool:
        return any(line.is_undecided for line in self.lines.values())

    def note(self, clip: Clip, history: History) -> None:
        if clip.limit is not None and clip.limit >= _ONLY_MEASURES:
            return
        bound_by_line(self.lines)
        line = self.lines.setdefault(clip.stack, ClipLine(clip))
        line.clip = clip
        updates = history.updates_since(clip.before - 1)
        line.stepped = frozenset(update.optimizer for update in updates)

    def review(self, update: Update, held: set[int], history: History) -> list[UselessClip]:
        """Judges the clips before a step of the optimizer with the leaves `held`."""
        if not history.calls:
            return []
        call = history.calls[-1]
        filled = held.intersection(call.leaves or ())
        is_clipped = False
        problems = []
        for line in self._lines_for(update, filled, history):
            line.was_judged = True
            problem = _problem(line, update, filled, history)
            if problem:
                problems.append((line, problem))
            elif line.clip.before == update.before:
                line.misses = 0
                is_clipped = True
        useless = []
        for line, problem in problems:
            if is_clipped and problem != "scaled":  # an idle clip does no harm beside a good one
                continue
            line.misses += 1
            if line.misses == ENOUGH_UPDATES:
                useless.append(UselessClip(line, line.clip, problem, call, update))
        return useless

    def _lines_for(self, update: Update, filled: set[int], history: History) -> list[ClipLine]:
        """The lines that ran since the optimizer's step before, and may be meant for its leaves."""
        if not filled:
            return []
        cycle_began = 0
        for earlier in updates_of(update.optimizer, history):
            if earlier is not update:
                cycle_began = earlier.before
        lines = []
        for line in self.lines.values():
            clip = line.clip
            if clip.before < cycle_began and not _came_before_training(clip):
                continue
            if clip.is_used_up or clip.leaves & filled:
                lines.append(line)
        return lines


def _came_before_training(clip: Clip) -> bool:
    """Some programs clip once, before the loop, as if that were a setting for all updates."""
    return clip.before == 0 and not clip.with_gradient and not clip.is_used_up


def _problem(line: ClipLine, update: Update, filled: set[int], history: History) -> Problem | None:
    clip = line.clip
    if clip.is_used_up:
        return "used up"
    if clip.before >= update.before:
        return "scaled" if _clips_scaled_gradients(clip, update, filled, history) else None
    if not clip.with_gradient & filled:
        return "too early"
    if update.optimizer in line.stepped:
        return "too late"
    return None  # it clipped a part of a sum of gradients


def _clips_scaled_gradients(clip: Clip, update: Update, filled: set[int], history: History) -> bool:
    if clip.is_scale_large is None or not clip.is_scale_large.value:
        return False
    if update.optimizer in clip.unscaled:
        return False
    is_unscaled_later = history.ledger.last("unscaled", filled) == update.before
    return is_unscaled_later and clip.limit is not None and clip.limit <= _LARGEST_UNSCALED_LIMIT

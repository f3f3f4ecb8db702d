"""Holds an edit to the state that it says it leaves alone.

While two runs train alike, all their state must agree. Once their gradients differ, by rounding or because the
edit says so, all that follows from the weights may differ too, and less and less is left to compare.
"""

import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from gradsan.model.run import Comparison
from gradsan.model.trial import SORTS, Progress, Snapshot
from gradsan.model.words import count, listing
from gradsan.trials import state
from gradsan.trials.state import Match, Scope
from gradsan.trials.steps import COARSE_TOLERANCE, Step, by_step, is_close

_WEIGHTS = frozenset({"parameter", "setting", "schedule", "optimizer"})
"""What a forward pass leaves alone, so that it does not matter how far that has got."""
_FORWARD = frozenset({"buffer", "generator"})
"""A forward pass that is run again moves batch-norm statistics, and draws dropout masks."""
_MODEL = frozenset({"parameter", "buffer", "mode", "schedule"})
"""What stays close while the weights do. A loss near zero, or a draw at a threshold, does not."""
_ROUNDED_TOLERANCE = 1e-3
_MOST_DRIFT = 4
"""Rounding parts the weights by less than this many of their updates in one step."""


@dataclass
class Agreement:
    """For how long two runs had the same losses and gradients."""

    steps: int = 0
    exact: bool = True
    """Whether the last of those steps was the same to the bit, as all before it were."""
    throughout: bool = False


class Untouched:
    def __init__(
        self, before: Progress, after: Progress, changes: str, agreement: Agreement, scope: Scope
    ) -> None:
        self.changes, self.agreement, self.scope = changes, agreement, scope
        self.before, self.after = _in_steps(before), _in_steps(after)
        self.calls, self.other_calls = by_step(before.measures), by_step(after.measures)
        self.ends = _at_end(before), _at_end(after)
        shared = self.calls.keys() & self.other_calls.keys()
        self.merges_calls = any(
            len(self.other_calls[step].losses) < len(self.calls[step].losses) for step in shared
        )

    def compare(self) -> Comparison:
        seen: list[tuple[int | None, list[Match]]] = []
        for step, found in self._moments():
            if differing := [match for match in found if not match.is_same]:
                objection = f"{_span([step])}: {_names(differing)} would differ from the original's"
                return Comparison(objection=objection, rests_on_values=True)
            if found:
                seen.append((step, found))
        return Comparison(_summary(seen))

    def _moments(self) -> Iterator[tuple[int | None, list[Match]]]:
        """Each step, or None for the end, with what is compared in it."""
        steps = sorted(self.before.keys() & self.after.keys())
        if self.changes == "nothing":
            yield from self._in_whole_run(steps)
        elif self.changes == "updates" and 1 in steps:
            yield 1, _of(self._at_first_call(1), {"parameter"})
        elif self.changes != "model" and 1 in steps:
            yield 1, self._before_gradients(1)
            if 2 in steps:
                yield 2, self._after_first_step()

    def _in_whole_run(self, steps: list[int]) -> Iterator[tuple[int | None, list[Match]]]:
        agreement, last = self.agreement, 0
        for step in steps:
            if step == agreement.steps and not agreement.exact:
                yield step, self._near_rounding(step)
            elif step <= agreement.steps or agreement.throughout:
                yield step, self._in_step(step)
            elif agreement.exact:  # a step begins with what the one before it has left
                if step == agreement.steps + 1:
                    yield step, self._in_step(step)
                return
            elif self._has_drifted(self._at_first_call(step)):
                yield step, self._beyond_drift(step)
                return
            elif step == agreement.steps + 1:
                yield step, self._near_rounding(step)
            else:
                yield step, _of(self._in_step(step, COARSE_TOLERANCE), _MODEL)
            last = step
        before, after = self.ends
        if not (before and after):
            return
        if agreement.throughout:
            yield None, list(state.matches(before, after, self.scope))
        elif not agreement.exact:
            was_just_close = last > agreement.steps and last == before[0].step
            if was_just_close or not self._has_drifted(state.matches(before, after, self.scope)):
                yield None, _of(state.matches(before, after, self.scope, COARSE_TOLERANCE), _MODEL)

    def _in_step(self, step: int, tolerance: float = state.TOLERANCE) -> list[Match]:
        """The edit may have merged calls. The runs then meet again at an update."""
        before, after = self.before[step], self.after[step]
        if len(before) == len(after) > 1 and _has_same_loss(before[-1], after[-1], tolerance):
            return list(state.matches(before, after, self.scope, tolerance))
        found = self._at_first_call(step, tolerance)
        is_same_call = not self.merges_calls and _has_same_loss(before[0], after[0], tolerance)
        return found if is_same_call else _of(found, _WEIGHTS)

    def _near_rounding(self, step: int) -> list[Match]:
        """An optimizer also keeps the gradients that are only rounding noise."""
        return _without(self._in_step(step, _ROUNDED_TOLERANCE), {"optimizer", "setting"})

    def _at_first_call(self, step: int, tolerance: float = state.TOLERANCE) -> list[Match]:
        return list(
            state.matches(self.before[step][:1], self.after[step][:1], self.scope, tolerance)
        )

    def _has_drifted(self, found: Iterable[Match]) -> bool:
        trained = [match.is_same for match in found if match.before.trained]
        return not (trained and all(trained))

    def _beyond_drift(self, step: int) -> list[Match]:
        """Adam makes a whole update of a gradient that is only rounding noise, but it makes no more than that."""
        if step != self.agreement.steps + 1 or step - 1 not in self.before:
            return []
        moves = state.matches(self.before[step - 1][:1], self.before[step][:1], self.scope)
        most = _MOST_DRIFT * max(
            (_distance(move) for move in moves if move.before.trained), default=math.inf
        )
        return [
            match
            for match in self._at_first_call(step)
            if match.before.trained and _distance(match) > most
        ]

    def _before_gradients(self, step: int) -> list[Match]:
        """For a step that begins with the same weights."""
        found = self._at_first_call(step)
        if not _has_same_calls(self.calls.get(step, Step()), self.other_calls.get(step, Step())):
            return _of(found, _WEIGHTS)
        return _without(found, _FORWARD) if self._computes_more(step) else found

    def _computes_more(self, step: int) -> bool:
        return self.after[step][0].nodes > self.before[step][0].nodes

    def _after_first_step(self) -> list[Match]:
        found = {match.name: match for match in self._apart_from_gradients()}
        if self.changes == "later-steps" and self.agreement.steps and self.agreement.exact:
            for match in self._before_gradients(2):
                if not state.is_written_less(match.before, match.after):
                    found[match.name] = match
        return list(found.values())

    def _apart_from_gradients(self) -> Iterator[Match]:
        """What step 1 leaves behind, whichever gradients it followed."""
        before, after = self.calls.get(1, Step()), self.other_calls.get(1, Step())
        if before.failed or (len(before.losses), before.updates) != (
            len(after.losses),
            after.updates,
        ):
            return  # step 2 may begin at another place
        for match in self._at_first_call(2):
            sort = match.before.sort
            if sort == "setting":  # a program may adapt its rate to its gradients
                is_held = self._is_named(match)
            elif sort == "generator":  # other actions make an episode longer, and draw more
                is_held = (
                    self.changes == "later-steps"
                    and self._is_named(match)
                    and not self._computes_more(2)
                )
            elif sort == "parameter":
                is_held = _is_written_otherwise(match)
            else:
                is_held = sort in ("mode", "schedule")
            if is_held:
                yield match

    def _is_named(self, match: Match) -> bool:
        """Whether the edit touches the last part of its path."""
        path = match.name.rpartition("`")[0]
        return any(word in self.scope.identifiers for word in state.words(path)[-1:])


def _is_written_otherwise(match: Match) -> bool:
    """A running average of the weights gets other values, but it gets them by as many writes."""
    return match.before.writes != match.after.writes and not (
        match.before.trained or match.after.trained
    )


def _in_steps(progress: Progress) -> dict[int, list[Snapshot]]:
    during = [snapshot for snapshot in progress.snapshots if snapshot.moment != "end"]
    return {
        step: list(group) for step, group in groupby(during, key=lambda snapshot: snapshot.step)
    }


def _at_end(progress: Progress) -> list[Snapshot]:
    return [snapshot for snapshot in progress.snapshots if snapshot.moment == "end"]


def _of(found: Iterable[Match], sorts: Collection[str]) -> list[Match]:
    return [match for match in found if match.before.sort in sorts]


def _without(found: Iterable[Match], sorts: Collection[str]) -> list[Match]:
    return _of(found, SORTS.keys() - sorts)


def _distance(match: Match) -> float:
    return math.hypot(
        *(a - b for a, b in zip(match.before.sketch.sums, match.after.sketch.sums, strict=False))
    )


def _has_same_loss(before: Snapshot, after: Snapshot, tolerance: float) -> bool:
    return is_close(before.loss, after.loss, min(tolerance, _ROUNDED_TOLERANCE) * abs(before.loss))


def _has_same_calls(before: Step, after: Step) -> bool:
    """A call that fails may be the last that the original makes."""
    losses = after.losses[: len(before.losses)] if before.failed else after.losses
    return bool(losses) and losses == before.losses


def _names(differing: list[Match]) -> str:
    """A variable is often just another name for a parameter, so only the first sort that differs is named."""
    sort = min((match.before.sort for match in differing), key=list(SORTS).index)
    return listing(match.name for match in _of(differing, {sort}))


def _summary(seen: list[tuple[int | None, list[Match]]]) -> list[str]:
    """A line for each stretch in which the same sorts of state were compared."""
    lines = []
    for _, group in groupby(seen, key=lambda moment: _counts(moment[1]).keys()):
        steps, found = zip(*group, strict=True)
        amounts = [count(amount, noun) for noun, amount in _counts(max(found, key=len)).items()]
        lines.append(f"{_span(steps)}: same {listing(amounts, len(SORTS))}")
    return lines


def _counts(found: list[Match]) -> dict[str, int]:
    counts = dict.fromkeys(SORTS.values(), 0)
    for match in found:
        counts[SORTS[match.before.sort]] += 1
    return {noun: amount for noun, amount in counts.items() if amount}


def _span(steps: Collection[int | None]) -> str:
    numbers = [step for step in steps if step is not None]
    parts = []
    if len(numbers) == 1:
        parts.append(f"step {numbers[0]}")
    elif numbers:
        span = f"steps {numbers[0]} to {numbers[-1]}"
        is_sampled = numbers[-1] - numbers[0] >= len(numbers)
        parts.append(f"{len(numbers)} of {span}" if is_sampled else span)
    if None in steps:
        parts.append("at the end")
    return " and ".join(parts)

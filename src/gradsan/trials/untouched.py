"""Holds an edit to the state that it says it leaves alone.

While two runs train alike, all their state must agree. Once their gradients differ, by rounding or
because the edit says so, all that follows from the weights may differ too. Less and less is then
left to compare.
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
from gradsan.trials.steps import COARSE_TOLERANCE, Step, by_step, describe_steps, is_close

_WEIGHTS = frozenset({"parameter", "setting", "schedule", "optimizer"})
"""The sorts of state that a forward pass leaves alone, however far it has got."""
_FORWARD = frozenset({"buffer", "generator"})
"""A forward pass that is run again moves batch-norm statistics, and draws dropout masks."""
_MODEL = frozenset({"parameter", "buffer", "mode", "schedule"})
"""The sorts that stay close while the weights do. A variable such as a tiny loss does not."""
_ROUNDED_TOLERANCE = 1e-3
_MOST_DRIFT = 4
"""Rounding parts the weights by less than this many of their updates in one step."""
_Moment = tuple[int | None, list[Match]]
"""A step, or None for the end of the run, with what is compared there."""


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
        self.changes = changes
        self.agreement = agreement
        self.scope = scope
        self.before = _snapshots_by_step(before)
        self.after = _snapshots_by_step(after)
        self.end_before = _at_end(before)
        self.end_after = _at_end(after)
        self.calls_before = by_step(before.measures)
        self.calls_after = by_step(after.measures)
        self.merges_calls = False
        for step in self.calls_before.keys() & self.calls_after.keys():
            if len(self.calls_after[step].losses) < len(self.calls_before[step].losses):
                self.merges_calls = True

    def compare(self) -> Comparison:
        compared: list[_Moment] = []
        for step, matches in self._moments():
            differing = [match for match in matches if not match.is_same]
            if differing:
                rejection = f"{_span([step])}: {_names(differing)} would differ from the original's"
                return Comparison(rejection=rejection, rests_on_values=True)
            if matches:
                compared.append((step, matches))
        return Comparison(_summary(compared))

    def _moments(self) -> Iterator[_Moment]:
        steps = sorted(self.before.keys() & self.after.keys())
        if self.changes == "nothing":
            yield from self._in_whole_run(steps)
        elif self.changes == "model" or 1 not in steps:
            return
        elif self.changes == "updates":
            yield 1, _of(self._at_first_call(1), {"parameter"})
        else:
            yield 1, self._before_gradients(1)
            if 2 in steps:
                yield 2, self._after_first_step()

    def _in_whole_run(self, steps: list[int]) -> Iterator[_Moment]:
        """For an edit that says it changes nothing."""
        agreement = self.agreement
        if agreement.throughout:
            for step in steps:
                yield step, self._in_step(step)
            if self.end_before and self.end_after:
                yield None, self._at_end()
        elif agreement.exact:
            # A step begins with what the one before it has left, so one more can be compared.
            for step in steps:
                if step <= agreement.steps + 1:
                    yield step, self._in_step(step)
        else:
            yield from self._with_rounding(steps)

    def _with_rounding(self, steps: list[int]) -> Iterator[_Moment]:
        """For runs whose gradients began to differ by rounding, and which then drift apart."""
        first_rounded = self.agreement.steps
        last = 0
        for step in steps:
            if step < first_rounded:
                yield step, self._in_step(step)
            elif step == first_rounded:
                yield step, self._near_rounding(step)
            elif _has_drifted(self._at_first_call(step)):
                yield step, self._beyond_drift(step)
                return
            elif step == first_rounded + 1:
                yield step, self._near_rounding(step)
            else:
                yield step, _of(self._in_step(step, COARSE_TOLERANCE), _MODEL)
            last = step
        if not (self.end_before and self.end_after):
            return
        was_just_close = last > first_rounded and last == self.end_before[0].step
        if was_just_close or not _has_drifted(self._at_end()):
            yield None, _of(self._at_end(COARSE_TOLERANCE), _MODEL)

    def _at_end(self, tolerance: float = state.TOLERANCE) -> list[Match]:
        return list(state.matches(self.end_before, self.end_after, self.scope, tolerance))

    def _in_step(self, step: int, tolerance: float = state.TOLERANCE) -> list[Match]:
        """The edit may have merged calls. The runs then meet again at an update."""
        before = self.before[step]
        after = self.after[step]
        if len(before) == len(after) > 1 and _has_same_loss(before[-1], after[-1], tolerance):
            return list(state.matches(before, after, self.scope, tolerance))
        matches = self._at_first_call(step, tolerance)
        is_same_call = not self.merges_calls and _has_same_loss(before[0], after[0], tolerance)
        return matches if is_same_call else _of(matches, _WEIGHTS)

    def _near_rounding(self, step: int) -> list[Match]:
        """An optimizer's state is left out, since it also keeps gradients that are only noise."""
        return _without(self._in_step(step, _ROUNDED_TOLERANCE), {"optimizer", "setting"})

    def _at_first_call(self, step: int, tolerance: float = state.TOLERANCE) -> list[Match]:
        before = self.before[step][:1]
        after = self.after[step][:1]
        return list(state.matches(before, after, self.scope, tolerance))

    def _beyond_drift(self, step: int) -> list[Match]:
        """The weights that differ by more than rounding explains.

        Adam makes a whole update of a gradient that is only rounding noise, but no more than that.
        """
        if step != self.agreement.steps + 1 or step - 1 not in self.before:
            return []
        updates = state.matches(self.before[step - 1][:1], self.before[step][:1], self.scope)
        largest_update = max(map(_distance, _trained(updates)), default=math.inf)
        weights = _trained(self._at_first_call(step))
        return [match for match in weights if _distance(match) > _MOST_DRIFT * largest_update]

    def _before_gradients(self, step: int) -> list[Match]:
        """For a step that begins with the same weights."""
        matches = self._at_first_call(step)
        before = self.calls_before.get(step, Step())
        after = self.calls_after.get(step, Step())
        if not _has_same_calls(before, after):
            return _of(matches, _WEIGHTS)
        return _without(matches, _FORWARD) if self._computes_more(step) else matches

    def _computes_more(self, step: int) -> bool:
        return self.after[step][0].nodes > self.before[step][0].nodes

    def _after_first_step(self) -> list[Match]:
        by_name = {match.name: match for match in self._apart_from_gradients()}
        first_step_was_same = self.agreement.steps and self.agreement.exact
        if self.changes == "later-steps" and first_step_was_same:
            for match in self._before_gradients(2):
                if not state.is_written_less(match.before, match.after):
                    by_name[match.name] = match
        return list(by_name.values())

    def _apart_from_gradients(self) -> list[Match]:
        """What step 1 leaves behind, whichever gradients it followed."""
        before = self.calls_before.get(1, Step())
        after = self.calls_after.get(1, Step())
        is_alike = len(before.losses) == len(after.losses) and before.updates == after.updates
        if before.failed or not is_alike:
            return []  # step 2 may begin at another place
        return list(filter(self._is_independent_of_gradients, self._at_first_call(2)))

    def _is_independent_of_gradients(self, match: Match) -> bool:
        sort = match.before.sort
        if sort == "setting":  # a program may adapt its rate to its gradients
            return self._is_named(match)
        if sort == "generator":  # other actions make an episode longer, and draw more
            draws_alike = self.changes == "later-steps" and not self._computes_more(2)
            return draws_alike and self._is_named(match)
        if sort == "parameter":
            return _is_written_otherwise(match)
        return sort in ("mode", "schedule")

    def _is_named(self, match: Match) -> bool:
        """Whether the edit touches the last part of its path."""
        path = match.name.rpartition("`")[0]
        return any(word in self.scope.identifiers for word in state.words(path)[-1:])


def _trained(matches: Iterable[Match]) -> list[Match]:
    return [match for match in matches if match.before.trained]


def _has_drifted(matches: Iterable[Match]) -> bool:
    weights = _trained(matches)
    return not weights or not all(match.is_same for match in weights)


def _is_written_otherwise(match: Match) -> bool:
    """A running average of the weights gets other values, but it gets them by as many writes."""
    if match.before.trained or match.after.trained:
        return False
    return match.before.writes != match.after.writes


def _snapshots_by_step(progress: Progress) -> dict[int, list[Snapshot]]:
    during = [snapshot for snapshot in progress.snapshots if snapshot.moment != "end"]
    return {
        step: list(group) for step, group in groupby(during, key=lambda snapshot: snapshot.step)
    }


def _at_end(progress: Progress) -> list[Snapshot]:
    return [snapshot for snapshot in progress.snapshots if snapshot.moment == "end"]


def _of(matches: Iterable[Match], sorts: Collection[str]) -> list[Match]:
    return [match for match in matches if match.before.sort in sorts]


def _without(matches: Iterable[Match], sorts: Collection[str]) -> list[Match]:
    return _of(matches, SORTS.keys() - sorts)


def _distance(match: Match) -> float:
    pairs = zip(match.before.sketch.sums, match.after.sketch.sums, strict=False)
    return math.hypot(*(before - after for before, after in pairs))


def _has_same_loss(before: Snapshot, after: Snapshot, tolerance: float) -> bool:
    return is_close(before.loss, after.loss, min(tolerance, _ROUNDED_TOLERANCE) * abs(before.loss))


def _has_same_calls(before: Step, after: Step) -> bool:
    """A call that fails may be the last that the original makes."""
    losses = after.losses[: len(before.losses)] if before.failed else after.losses
    return bool(losses) and losses == before.losses


def _names(differing: list[Match]) -> str:
    """A variable is often another name for a parameter, so only the first sort is named."""
    sort = min((match.before.sort for match in differing), key=list(SORTS).index)
    return listing(match.name for match in _of(differing, {sort}))


def _summary(compared: list[_Moment]) -> list[str]:
    """A line for each stretch in which the same sorts of state were compared."""
    lines = []
    for _, group in groupby(compared, key=lambda moment: _counts(moment[1]).keys()):
        steps, matches = zip(*group, strict=True)
        most = _counts(max(matches, key=len))
        amounts = [count(amount, noun) for noun, amount in most.items()]
        lines.append(f"{_span(steps)}: same {listing(amounts, len(SORTS))}")
    return lines


def _counts(matches: list[Match]) -> dict[str, int]:
    counts = dict.fromkeys(SORTS.values(), 0)
    for match in matches:
        counts[SORTS[match.before.sort]] += 1
    return {noun: amount for noun, amount in counts.items() if amount}


def _span(steps: Collection[int | None]) -> str:
    numbers = [step for step in steps if step is not None]
    parts = [describe_steps(numbers)] if numbers else []
    if None in steps:
        parts.append("at the end")
    return " and ".join(parts)

"""How far each pair of weights is apart in each update, beside what rounding explains."""

import math
from dataclasses import dataclass
from statistics import median

from gradsan.compare.judging import tolerance, vectors
from gradsan.compare.judging.matching import Matching, Pair
from gradsan.model.comparison import Difference
from gradsan.model.recording import FLOAT32, Recording, Sketch, Update, WeightUpdate

_BLIND = 0.5
"""If each gradient has a tolerance of this share, most mistakes would get through."""
_SLIGHT, _PARALLEL = 4.0, 0.999
_SETTINGS = ("lr", "weight_decay", "betas", "momentum")
_UNTOUCHED = WeightUpdate(None, vectors.ZEROS, 0.0)


@dataclass(slots=True)
class Gap:
    """Between two gradients, or two changes, of one weight."""

    pair: Pair
    first: Sketch | None
    second: Sketch | None
    allowed: float
    has_known_cause: bool = False

    @property
    def distance(self) -> float:
        return vectors.distance(self.first, self.second)

    @property
    def size(self) -> float:
        return vectors.norm(self.first) or vectors.norm(self.second)

    @property
    def is_wide(self) -> bool:
        are_finite = [math.isfinite(vectors.norm(one)) for one in (self.first, self.second)]
        return self.distance > self.allowed if all(are_finite) else any(are_finite)

    def relative(self) -> Difference | None:
        if not self.size:
            return None
        difference, allowed = self.distance / self.size, self.allowed / self.size
        if not math.isfinite(difference + allowed):
            return Difference(None, 0.0) if self.is_wide else None
        return Difference(float(f"{difference:.4g}"), float(f"{allowed:.4g}"))


@dataclass
class Step:
    """One update of both runs."""

    number: int
    first: Update
    second: Update
    gradients: list[Gap]
    changes: list[Gap]
    has_measured_noise: bool = False
    is_exact: bool = False
    """Whether all gradients so far are equal to the bit."""

    @property
    def is_skipped(self) -> bool:
        return self.first.is_skipped or self.second.is_skipped

    @property
    def wide(self) -> list[Gap]:
        return [] if self._may_be_a_kink else self._beyond_tolerance

    @property
    def _beyond_tolerance(self) -> list[Gap]:
        """Those of the gradients if there are any, since the changes follow from them."""
        return [gap for gap in self.gradients if gap.is_wide] or [
            gap for gap in self.changes if gap.is_wide
        ]

    @property
    def _may_be_a_kink(self) -> bool:
        """In half precision, runs that have drifted apart fall on two sides of a ReLU now and then.

        That is too rare for the noise to show. It goes a little beyond the tolerance, and is never a mere factor.
        """
        gaps = self._beyond_tolerance
        if (
            not gaps
            or self.number == 1
            or self.is_exact
            or max(self.first.precision, self.second.precision) == FLOAT32
        ):
            return False
        is_slight = all(
            gap.distance < _SLIGHT * gap.allowed and not gap.has_known_cause for gap in gaps
        )
        is_factor = all(vectors.cosine(gap.first, gap.second) > _PARALLEL for gap in gaps)
        return self.has_measured_noise and is_slight and not is_factor

    @property
    def has_same_gradients(self) -> bool:
        return not any(gap.is_wide for gap in self.gradients)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(gap.distance) for gap in self.gradients)

    @property
    def is_blind(self) -> bool:
        if self._may_be_a_kink:
            return True
        return (
            min((gap.allowed / gap.size for gap in self.gradients if gap.size), default=0.0)
            > _BLIND
        )

    @property
    def ends_comparison(self) -> bool:
        """Whether the updates after it can say nothing."""
        if self.is_skipped:
            return self.first.is_skipped != self.second.is_skipped
        return bool(self.wide) or not self.is_finite or self.is_blind


def steps(first: Recording, second: Recording, matching: Matching) -> list[Step]:
    found: list[Step] = []
    while len(found) < min(len(first.updates), len(second.updates)):
        found.append(next_step(first, second, matching, found))
    return found


def next_step(first: Recording, second: Recording, matching: Matching, earlier: list[Step]) -> Step:
    index = len(earlier)
    found = Step(index + 1, first.updates[index], second.updates[index], [], [])
    if found.is_skipped:
        return found
    found.has_measured_noise = any(any(side.noise[index : index + 1]) for side in (first, second))
    has_steps = any(
        map(_is_stepped, [*found.first.weights.values(), *found.second.weights.values()])
    )
    for pair in (*matching.pairs, *matching.lone):
        own = found.first.weights.get(pair.first, _UNTOUCHED)
        other = found.second.weights.get(pair.second, _UNTOUCHED)
        if has_steps and not _is_stepped(own) and not _is_stepped(other):
            continue  # a gradient that nothing applies does no harm
        ours = tolerance.of_weight(first, pair.first, index)
        theirs = tolerance.of_weight(second, pair.second, index)
        found.gradients.append(
            Gap(pair, own.gradient, other.gradient, _larger(ours.gradient, theirs.gradient))
        )
        found.changes.append(_change_gap(found, pair, _larger(ours.change, theirs.change)))
    found.is_exact = all(gap.distance == 0 for gap in found.gradients) and (
        not earlier or earlier[-1].is_exact
    )
    if found.is_exact:
        _tighten_changes(found, first)
    recent = [step for step in earlier[-tolerance.WINDOW :] if not step.wide]
    _allow_for_drift(found.gradients, [step.gradients for step in recent])
    _allow_for_drift(found.changes, [step.changes for step in recent])
    return found


def _change_gap(step: Step, pair: Pair, allowed: float) -> Gap:
    own = step.first.weights.get(pair.first, _UNTOUCHED)
    other = step.second.weights.get(pair.second, _UNTOUCHED)
    gap = Gap(pair, own.change, other.change, allowed)
    if own.group is None or other.group is None:
        return gap
    ours, theirs = step.first.groups[own.group], step.second.groups[other.group]
    if ours == theirs:
        gap.allowed = _larger(allowed, tolerance.SAME_OPTIMIZER * gap.size)
    elif ours["optimizer"] == theirs["optimizer"] and any(
        ours.get(name) != theirs.get(name) for name in _SETTINGS
    ):
        gap.allowed = tolerance.rounding(
            own, step.number - 1
        ).change  # noise need not explain what these do
        gap.has_known_cause = True
    return gap


def _tighten_changes(step: Step, first: Recording) -> None:
    """The noise of the gradients cannot explain a change, if they have none."""
    for gap in step.changes:
        if entry := step.first.weights.get(gap.pair.first):
            last_digits = first.weights[gap.pair.first].precision * entry.norm
            gap.allowed = min(
                gap.allowed, max(tolerance.SAME_OPTIMIZER * gap.size, 2 * last_digits)
            )


def _allow_for_drift(gaps: list[Gap], earlier: list[list[Gap]]) -> None:
    """Once rounding has driven the runs well apart, only a leap is a difference."""
    shares = [[gap.distance / gap.size for gap in step if gap.size] for step in earlier]
    typical = max((median(step) for step in shares if step), default=0.0)
    if typical > tolerance.ROUGH:
        for gap in gaps:
            if not gap.has_known_cause:
                gap.allowed = max(gap.allowed, tolerance.MARGIN * typical * gap.size)


def last_step(found: list[Step]) -> Step | None:
    """The first that differs, or after which nothing can be said."""
    return next((one for one in found if one.ends_comparison), None)


def _is_stepped(entry: WeightUpdate) -> bool:
    return entry.group is not None or any(entry.change)


def _larger(*tolerances: float) -> float:
    return max(filter(math.isfinite, tolerances), default=0.0)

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
_SLIGHT = 4.0
"""A gap of less than this many tolerances may come from a ReLU that rounding has flipped."""
_PARALLEL = 0.999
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
        is_first_finite = vectors.is_finite(self.first)
        is_second_finite = vectors.is_finite(self.second)
        if is_first_finite and is_second_finite:
            return self.distance > self.allowed
        return is_first_finite != is_second_finite

    def sketch_of(self, side: str) -> Sketch | None:
        return self.first if side == "first" else self.second

    def relative(self) -> Difference | None:
        if not self.size:
            return None
        difference = self.distance / self.size
        allowed = self.allowed / self.size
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
    def precision(self) -> float:
        return max(self.first.precision, self.second.precision)

    @property
    def relative_tolerances(self) -> list[float]:
        """The tolerance of each gradient, as a share of its norm."""
        return [gap.allowed / gap.size for gap in self.gradients if gap.size]

    @property
    def wide(self) -> list[Gap]:
        return [] if self._may_be_a_kink else self._beyond_tolerance

    @property
    def _beyond_tolerance(self) -> list[Gap]:
        """Gaps between changes count only if the gradients agree, since they follow from them."""
        return _wide_among(self.gradients) or _wide_among(self.changes)

    @property
    def _may_be_a_kink(self) -> bool:
        """In half precision, runs that have drifted apart may fall on two sides of a ReLU.

        That is too rare to show in the measured noise. It goes a little beyond the tolerance, and
        is never a mere factor.
        """
        may_have_drifted = self.number > 1 and not self.is_exact
        if not may_have_drifted or self.precision == FLOAT32 or not self.has_measured_noise:
            return False
        gaps = self._beyond_tolerance
        if not gaps or any(gap.has_known_cause for gap in gaps):
            return False
        is_slight = all(gap.distance < _SLIGHT * gap.allowed for gap in gaps)
        is_factor = all(vectors.cosine(gap.first, gap.second) > _PARALLEL for gap in gaps)
        return is_slight and not is_factor

    @property
    def has_same_gradients(self) -> bool:
        return not any(gap.is_wide for gap in self.gradients)

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(gap.distance) for gap in self.gradients)

    @property
    def is_blind(self) -> bool:
        """Whether rounding could hide a real difference."""
        return self._may_be_a_kink or min(self.relative_tolerances, default=0.0) > _BLIND

    @property
    def ends_comparison(self) -> bool:
        """Whether the updates after it can say nothing."""
        if self.is_skipped:
            return self.first.is_skipped != self.second.is_skipped
        return bool(self.wide) or not self.is_finite or self.is_blind


def _wide_among(gaps: list[Gap]) -> list[Gap]:
    return [gap for gap in gaps if gap.is_wide]


def steps(first: Recording, second: Recording, matching: Matching) -> list[Step]:
    compared: list[Step] = []
    for _ in range(min(len(first.updates), len(second.updates))):
        compared.append(next_step(first, second, matching, compared))
    return compared


def next_step(first: Recording, second: Recording, matching: Matching, earlier: list[Step]) -> Step:
    index = len(earlier)
    step = Step(index + 1, first.updates[index], second.updates[index], [], [])
    if step.is_skipped:
        return step
    step.has_measured_noise = _has_noise(first, index) or _has_noise(second, index)
    _add_gaps(step, first, second, matching)
    was_exact = not earlier or earlier[-1].is_exact
    step.is_exact = was_exact and all(gap.distance == 0 for gap in step.gradients)
    if step.is_exact:
        _tighten_changes(step, first)
    recent = [before for before in earlier[-tolerance.WINDOW :] if not before.wide]
    _allow_for_drift(step.gradients, [before.gradients for before in recent])
    _allow_for_drift(step.changes, [before.changes for before in recent])
    return step


def _has_noise(recording: Recording, index: int) -> bool:
    return index < len(recording.noise) and bool(recording.noise[index])


def _add_gaps(step: Step, first: Recording, second: Recording, matching: Matching) -> None:
    entries = [*step.first.weights.values(), *step.second.weights.values()]
    has_steps = any(map(_is_stepped, entries))
    for pair in matching.pairs + matching.lone:
        in_first = step.first.weights.get(pair.first, _UNTOUCHED)
        in_second = step.second.weights.get(pair.second, _UNTOUCHED)
        if has_steps and not _is_stepped(in_first) and not _is_stepped(in_second):
            continue  # a gradient that nothing applies does no harm
        first_noise = tolerance.of_weight(first, pair.first, step.number - 1)
        second_noise = tolerance.of_weight(second, pair.second, step.number - 1)
        allowed = _larger(first_noise.gradient, second_noise.gradient)
        step.gradients.append(Gap(pair, in_first.gradient, in_second.gradient, allowed))
        allowed = _larger(first_noise.change, second_noise.change)
        step.changes.append(_change_gap(step, pair, allowed))


def _change_gap(step: Step, pair: Pair, allowed: float) -> Gap:
    in_first = step.first.weights.get(pair.first, _UNTOUCHED)
    in_second = step.second.weights.get(pair.second, _UNTOUCHED)
    gap = Gap(pair, in_first.change, in_second.change, allowed)
    if in_first.group is None or in_second.group is None:
        return gap
    first_settings = step.first.groups[in_first.group]
    second_settings = step.second.groups[in_second.group]
    if first_settings == second_settings:
        gap.allowed = _larger(allowed, tolerance.SAME_OPTIMIZER * gap.size)
    elif _is_tuned_otherwise(first_settings, second_settings):
        # The settings explain a difference, so the measured noise gets no say.
        gap.allowed = tolerance.rounding(in_first, step.number - 1).change
        gap.has_known_cause = True
    return gap


def _is_tuned_otherwise(first: dict[str, str], second: dict[str, str]) -> bool:
    if first["optimizer"] != second["optimizer"]:
        return False
    return any(first.get(name) != second.get(name) for name in _SETTINGS)


def _tighten_changes(step: Step, first: Recording) -> None:
    """If the gradients are equal to the bit, their noise cannot explain another change."""
    for gap in step.changes:
        entry = step.first.weights.get(gap.pair.first)
        if entry is None:
            continue
        last_digits = first.weights[gap.pair.first].precision * entry.norm
        rounding = max(tolerance.SAME_OPTIMIZER * gap.size, 2 * last_digits)
        gap.allowed = min(gap.allowed, rounding)


def _allow_for_drift(gaps: list[Gap], earlier: list[list[Gap]]) -> None:
    """Once rounding has driven the runs well apart, only a leap is a difference."""
    medians = []
    for gaps_of_step in earlier:
        shares = [gap.distance / gap.size for gap in gaps_of_step if gap.size]
        if shares:
            medians.append(median(shares))
    typical = max(medians, default=0.0)
    if typical > tolerance.ROUGH:
        for gap in gaps:
            if not gap.has_known_cause:
                gap.allowed = max(gap.allowed, tolerance.MARGIN * typical * gap.size)


def last_step(compared: list[Step]) -> Step | None:
    """The first step that differs, or after which nothing can be said."""
    for step in compared:
        if step.ends_comparison:
            return step
    return None


def _is_stepped(entry: WeightUpdate) -> bool:
    return entry.group is not None or any(entry.change)


def _larger(*tolerances: float) -> float:
    return max(filter(math.isfinite, tolerances), default=0.0)

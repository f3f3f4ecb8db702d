"""The measures of one process, step by step, and how two steps differ."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product

from gradsan.model.trial import Measure, Sketch

_TOLERANCE = 1e-3
COARSE_TOLERANCE = 3e-2
_NOISE = 1e-2
"""A gradient that should be zero is only noise, so each may be off by this share of the largest."""
Gradients = dict[str, Sketch]


def _added(parts: Iterable[Gradients]) -> Gradients:
    total: Gradients = {}
    for part in parts:
        for key, sketch in part.items():
            total[key] = total[key] + sketch if key in total else sketch
    return total


def _is_finite(sketch: Sketch) -> bool:
    return all(map(math.isfinite, sketch.sums))


@dataclass
class Step:
    measures: list[Measure] = field(default_factory=list)

    def _of(self, *sorts: str) -> list[Measure]:
        return [measure for measure in self.measures if measure.what in sorts]

    @property
    def failed(self) -> bool:
        return bool(self._of("failed"))

    @property
    def losses(self) -> list[float]:
        calls = self._of("backward", "failed") or self._of("grad")
        return [call.loss for call in calls if call.loss is not None]

    @property
    def sent(self) -> Gradients:
        """By all its losses together, so that one call for their sum compares equal."""
        return _added(call.gradients for call in self._of("backward", "grad"))

    @property
    def followed(self) -> Gradients:
        return _added(update.gradients for update in self._of("update"))

    @property
    def updates(self) -> int:
        return len(self._of("update"))

    @property
    def overflowed(self) -> set[str]:
        """The parameters whose gradient a GradScaler made too large. It then skips their update."""
        if not any(measure.scaled for measure in self.measures):
            return set()
        return {key for key, sketch in self.sent.items() if not _is_finite(sketch)}

    @property
    def tolerance(self) -> float:
        return COARSE_TOLERANCE if any(measure.coarse for measure in self.measures) else _TOLERANCE


def by_step(measures: list[Measure]) -> dict[int, Step]:
    steps: dict[int, Step] = {}
    for measure in measures:
        steps.setdefault(measure.step, Step()).measures.append(measure)
    return steps


def describe_steps(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    span = f"steps {steps[0]} to {steps[-1]}"
    is_sampled = steps[-1] - steps[0] >= len(steps)
    return f"{len(steps)} of {span}" if is_sampled else span


def is_close(a: float, b: float, margin: float) -> bool:
    return a == b or abs(a - b) <= margin or (math.isnan(a) and math.isnan(b))


def same_loss(before: Step, after: Step) -> bool:
    margin = before.tolerance * sum(map(abs, before.losses)) + 1e-9
    return is_close(sum(before.losses), sum(after.losses), margin)


def shares_a_loss(before: Step, after: Step) -> bool:
    """A step's other losses may come after an update, which the edit was allowed to change."""
    if same_loss(before, after):
        return True
    pairs = product(before.losses, after.losses)
    return any(is_close(a, b, before.tolerance * abs(a) + 1e-9) for a, b in pairs)


def same_bits(before: Gradients, after: Gradients) -> bool:
    if before.keys() != after.keys():
        return False
    return all(is_near(sketch, after[key], 0.0) for key, sketch in before.items())


def is_near(before: Sketch, after: Sketch, margin: float) -> bool:
    """Rounding decides whether an overflow gives an infinity or a NaN, so those count as equal."""
    if not (_is_finite(before) and _is_finite(after)):
        return _is_finite(before) == _is_finite(after)
    return all(is_close(a, b, margin) for a, b in zip(before.sums, after.sums, strict=False))


def differing(
    before: Gradients, after: Gradients, keys: Iterable[str], tolerance: float
) -> list[str]:
    """A missing gradient counts as zeros."""
    norms = [sketch.norm for sketch in before.values()]
    largest = max(filter(math.isfinite, norms), default=0.0)

    def differs(key: str) -> bool:
        a = before.get(key)
        b = after.get(key)
        if a is None or b is None:
            only = a or b or Sketch()
            is_noise = only.norm <= tolerance * _NOISE * largest
            return not is_noise
        return not is_near(a, b, tolerance * (a.norm + _NOISE * largest))

    return list(filter(differs, keys))

"""How far rounding alone can drive two runs apart.

Up to the rounding of float32, a difference needs no explanation. Beyond that, one side runs again
with every weight moved a little, and the other side may differ a few times as much as that run
does.
"""

import math

from gradsan.compare.judging import vectors
from gradsan.model.recording import FLOAT32, Noise, Recording, Update, WeightUpdate

_GRADIENT_ROUNDING = 256 * FLOAT32
"""Relative to the gradient. Sums in another order differ by about 2 to 20 times FLOAT32."""
_CHANGE_ROUNDING = 1024 * FLOAT32
"""Adam divides each element by its own size, which magnifies the error of those near zero."""
SAME_OPTIMIZER = 6e-3
"""The tolerance for the changes of optimizers with equal settings.

Adam turns a gradient that is only rounding, as that of attention's key bias is, into a change of up
to this share. Allowing it spares most transformers a third run.
"""
_WEIGHT_ROUNDING = 2 * FLOAT32
"""A change is rounded to the digits of the weight that it is added to."""
_LEAST_PERTURBATION = 64 * FLOAT32
"""More than rounding, so that it also flips a ReLU whenever rounding may."""
ROUGH = 1e-3
"""Rounding of this share no longer acts smoothly: the runs then drift apart by fits and starts."""
MARGIN = 4.0
_DRIFT_MARGIN = 2.0
"""One more run shows only one of the ways in which two runs may drift apart."""
_FEW_VALUES = 8
"""The noise of so few values may come out small by chance."""
WINDOW = 3
"""Noise is uneven, so the largest of this many updates counts."""
_LONGEST_WAIT = 50
"""Updates, for a weight that is stepped only now and then."""


def perturbation(precision: float) -> float:
    return max(precision / 2, _LEAST_PERTURBATION)


def noise_between(update: Update, perturbed: Update, names: dict[str, str]) -> dict[str, Noise]:
    noise = {}
    for name, entry in update.weights.items():
        other = perturbed.weights.get(names.get(name, name))
        if other is None:
            continue
        gradient = vectors.distance(entry.gradient, other.gradient)
        change = vectors.distance(entry.change, other.change)
        if math.isfinite(gradient + change):
            noise[name] = Noise(gradient, change)
    return noise


def rounding(entry: WeightUpdate, index: int) -> Noise:
    """What float32 explains without any measurement."""
    drift = math.sqrt(index + 1)  # each update leaves the weights a little further apart
    gradient = _GRADIENT_ROUNDING * drift * vectors.norm(entry.gradient)
    change = _CHANGE_ROUNDING * drift * vectors.norm(entry.change) + _WEIGHT_ROUNDING * entry.norm
    return Noise(gradient, change)


def of_weight(recording: Recording, name: str, index: int) -> Noise:
    """The largest distances from this run's gradient and change that rounding explains."""
    entry = recording.updates[index].weights.get(name)
    if entry is None:
        return Noise(0.0, 0.0)
    floor = rounding(entry, index)
    weight = recording.weights[name]
    values = max(math.prod(weight.shape), 1)
    margin = MARGIN * (1 + _FEW_VALUES / values)
    recent = _recent_noise(recording, name, index)
    gradient = margin * max((noise.gradient for noise in recent), default=0.0)
    change = margin * max((noise.change for noise in recent), default=0.0)
    precision = recording.updates[index].precision
    if recent and precision > FLOAT32:
        # The perturbation is relative, so it cannot move weights that start at zero.
        gradient = max(gradient, precision * vectors.norm(entry.gradient))
        change = max(change, 2 * math.sqrt(precision) * vectors.norm(entry.change))
    if gradient > ROUGH * vectors.norm(entry.gradient):
        # These happen to single values, so one more run may well not show them.
        # Adam's first steps depend only on the sign of each gradient.
        flipped_signs = MARGIN * vectors.norm(entry.change) / math.sqrt(values)
        last_digits = weight.precision / 2 * entry.norm
        change = max(change, flipped_signs, last_digits)
        if len(recent) > 1:
            gradient *= _DRIFT_MARGIN
            change *= _DRIFT_MARGIN
    return Noise(max(floor.gradient, gradient), max(floor.change, change))


def _recent_noise(recording: Recording, name: str, index: int) -> list[Noise]:
    end = min(index + 1, len(recording.noise))
    recent = recording.noise[max(end - _LONGEST_WAIT, 0) : end]
    return [measured[name] for measured in recent if name in measured][-WINDOW:]

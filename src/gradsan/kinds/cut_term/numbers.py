"""Guesses which cut a Python number in a loss comes from, as in `loss + penalty.item()`.

The trace cannot follow a number. But one that comes from a cut moves with it from step to step.
"""

from typing import NamedTuple

from gradsan.model.events import Constant, Cut
from gradsan.model.site import Stack
from gradsan.model.tables import bound_by_line

ENOUGH_STEPS = 3
_SINGLE_PRECISION = 1e-6
_DOUBLE_PRECISION = 1e-11


class Sample(NamedTuple):
    """The number that one step added to the loss."""

    value: float | None
    escapes: dict[Stack, Cut]
    """The cuts that it may come from, by their lines."""


class NumberSources:
    def __init__(self) -> None:
        self._samples: dict[Stack, list[Sample]] = {}
        """Those of the last few steps, for each line that adds a number."""

    def source_of(self, constant: Constant, escapes: dict[Stack, Cut]) -> Cut | None:
        if not escapes:
            return None
        bound_by_line(self._samples)
        earlier = self._samples.get(constant.stack, [])[-ENOUGH_STEPS:]
        samples = self._samples[constant.stack] = [*earlier, Sample(constant.value, escapes)]
        values = [sample.value for sample in samples if sample.value is not None]
        if len(samples) < ENOUGH_STEPS or _has_repeats(values):
            return None
        lines = [line for line in escapes if all(line in sample.escapes for sample in samples)]
        if len(values) == len(samples):
            for line in lines:
                if _lie_on_a_line(values, _totals([line], samples)):
                    return escapes[line]
            if _lie_on_a_line(values, _totals(lines, samples)):
                return escapes[lines[0]]
        # The values prove nothing. That leaves a cut into an array, or one on the adding line.
        for line in reversed(lines):
            cut = escapes[line]
            if cut.reason == "discrete":
                continue
            if cut.total is None or _is_same_line(line, constant.stack):
                return cut
        return None


def _is_same_line(a: Stack, b: Stack) -> bool:
    return (a[0].file, a[0].line) == (b[0].file, b[0].line)


def _totals(lines: list[Stack], samples: list[Sample]) -> list[float]:
    """For each step, the sum of the numbers that left the graph on these lines."""
    totals = []
    for sample in samples:
        totals.append(sum(sample.escapes[line].total or 0.0 for line in lines))
    return totals


def _has_repeats(numbers: list[float]) -> bool:
    return len(set(numbers)) < len(numbers)


def _lie_on_a_line(values: list[float], totals: list[float]) -> bool:
    """Whether the values are a multiple of the totals, or a multiple plus an offset."""
    if _has_repeats(totals) or 0 in totals:
        return False
    slope = (values[1] - values[0]) / (totals[1] - totals[0])
    is_proportional = True
    is_affine = True
    for value, total in zip(values, totals, strict=True):
        if not abs(value - total * values[0] / totals[0]) <= _SINGLE_PRECISION * abs(value):
            is_proportional = False
        error = value - values[0] - slope * (total - totals[0])
        if not abs(error) <= _DOUBLE_PRECISION * abs(value):
            is_affine = False
    return is_proportional or is_affine

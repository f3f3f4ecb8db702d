"""Where the lines and labels of a plot go."""

import math
from itertools import chain
from typing import NamedTuple

from gradsan.model.gradients import Gradients

# The edges of the plotting area, in the SVG's units.
LEFT = 56
RIGHT = 410
TOP = 22
BOTTOM = 170
_MOST_LINES = 60


class Curve(NamedTuple):
    name: str
    points: str
    depth: int
    """From 0 at the input to 100 at the loss."""


class Plot(NamedTuple):
    title: str
    curves: list[Curve]
    steps: tuple[int, int]
    ticks: list[tuple[float, str]]


def _scaled(value: float, limits: tuple[float, float], start: float, stop: float) -> float:
    """Where a value lies on an axis whose limits are drawn at `start` and `stop`."""
    low, high = limits
    return round(start + (stop - start) * (value - low) / (high - low or 1), 1)


def _plot(title: str, series: dict[str, list[tuple[int, float]]], ticks: dict[int, str]) -> Plot:
    steps = [step for step, _ in chain.from_iterable(series.values())]
    x_limits = min(steps), max(steps)
    y_limits = min(ticks), max(ticks)
    curves = []
    for position, (name, points) in enumerate(series.items()):
        coordinates = []
        for step, value in points:
            x = _scaled(step, x_limits, LEFT, RIGHT)
            y = _scaled(value, y_limits, BOTTOM, TOP)
            coordinates.append(f"{x},{y}")
        depth = round(100 * position / max(len(series) - 1, 1))
        curves.append(Curve(name, " ".join(coordinates), depth))
    labels = [(_scaled(value, y_limits, BOTTOM, TOP), label) for value, label in ticks.items()]
    return Plot(title, curves, x_limits, labels)


def growth(points: list[tuple[int, int]]) -> Plot | None:
    if len(points) < 2:
        return None
    top = max(nodes for _, nodes in points)
    return _plot("nodes held", {"nodes held": list(points)}, {0: "0", top: f"{top:,}"})


def norms(gradients: Gradients) -> Plot | None:
    series = {}
    for name in _plotted_layers(gradients):
        points = []
        for sample in gradients.samples:
            norm = sample.norms.get(name, 0)
            if 0 < norm < math.inf:
                points.append((sample.step, math.log10(norm)))
        if len(points) > 1:
            series[name] = points
    if not series:
        return None
    powers = [power for _, power in chain.from_iterable(series.values())]
    low = math.floor(min(powers))
    high = math.floor(max(powers)) + 1
    stride = (high - low) // 6 + 1
    ticks = {power: f"1e{power}" for power in range(low, high + stride, stride)}
    return _plot("gradient norm", series, ticks)


def _plotted_layers(gradients: Gradients) -> list[str]:
    """Of very many layers, evenly spaced ones and the last."""
    sampled: set[str] = set()
    for sample in gradients.samples:
        sampled.update(sample.norms)
    names = [row.name for row in gradients.rows if row.name in sampled]
    stride = len(names) // _MOST_LINES + 1
    return names[:-1:stride] + names[-1:]

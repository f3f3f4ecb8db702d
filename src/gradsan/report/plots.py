"""Where the lines and labels of a plot go."""

import math
from typing import NamedTuple

from gradsan.model.gradients import Gradients

LEFT, RIGHT, TOP, BOTTOM = 56, 410, 22, 170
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


def _between(value: float, ends: tuple[float, float], start: float, stop: float) -> float:
    return round(start + (stop - start) * (value - ends[0]) / (ends[1] - ends[0] or 1), 1)


def _plot(title: str, series: dict[str, list[tuple[int, float]]], ticks: dict[int, str]) -> Plot:
    steps = [step for points in series.values() for step, _ in points]
    across, up = (min(steps), max(steps)), (min(ticks), max(ticks))
    curves = [
        Curve(
            name,
            " ".join(
                f"{_between(x, across, LEFT, RIGHT)},{_between(y, up, BOTTOM, TOP)}"
                for x, y in points
            ),
            round(100 * i / max(len(series) - 1, 1)),
        )
        for i, (name, points) in enumerate(series.items())
    ]
    return Plot(
        title, curves, across, [(_between(y, up, BOTTOM, TOP), label) for y, label in ticks.items()]
    )


def growth(points: list[tuple[int, int]]) -> Plot | None:
    if len(points) < 2:
        return None
    top = max(nodes for _, nodes in points)
    return _plot(
        "nodes held",
        {"nodes held": [(step, nodes) for step, nodes in points]},
        {0: "0", top: f"{top:,}"},
    )


def norms(gradients: Gradients) -> Plot | None:
    sampled = {name for sample in gradients.samples for name in sample.norms}
    names = [row.name for row in gradients.rows if row.name in sampled]
    names = [*names[: -1 : len(names) // _MOST_LINES + 1], *names[-1:]]
    series = {
        name: [
            (s.step, math.log10(s.norms[name]))
            for s in gradients.samples
            if 0 < s.norms.get(name, 0) < math.inf
        ]
        for name in names
    }
    series = {name: points for name, points in series.items() if len(points) > 1}
    if not (powers := [power for points in series.values() for _, power in points]):
        return None
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    stride = (high - low) // 6 + 1
    return _plot(
        "gradient norm",
        series,
        {power: f"1e{power}" for power in range(low, high + stride, stride)},
    )

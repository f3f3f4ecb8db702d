"""Where the lines and cells of a comparison's plots go."""

import math
from typing import NamedTuple

from gradsan.model.comparison import Comparison, Difference, Row
from gradsan.report.comparison import share

LEFT, RIGHT, TOP, BOTTOM = 56, 410, 12, 160
_SMALLEST, _LARGEST = 1e-9, 1e3
_MOST_ROWS, _MOST_UPDATES = 400, 100


class Point(NamedTuple):
    x: float
    y: float
    label: str
    is_beyond: bool


class Plot(NamedTuple):
    title: str
    differences: list[Point]
    tolerances: str
    """The points of a line."""
    ticks: list[tuple[float, str]]
    ends: tuple[str, str]


class Cell(NamedTuple):
    label: str
    shade: str
    """One of "none", "within", "near", "beyond" and "far"."""
    figures: Difference | None = None


def _series(comparison: Comparison, row: Row) -> list[Difference | None]:
    """Later updates only inherit the first difference, and their noise was not measured."""
    series = row.changes if comparison.what == "update" else row.gradients
    return series[: comparison.updates]


def _nearness(figures: Difference | None) -> float:
    if figures is None:
        return -1.0
    if figures.difference is None or not figures.tolerance:
        return math.inf
    return figures.difference / figures.tolerance


def _label(name: str, figures: Difference) -> str:
    return f"{name}: difference {share(figures.difference)}, tolerance {share(figures.tolerance)}"


def _power(value: float | None) -> float:
    return math.log10(min(max(_LARGEST if value is None else value, _SMALLEST), _LARGEST))


def _plot(title: str, named: list[tuple[str, Difference]], ends: tuple[str, str]) -> Plot:
    powers = [
        _power(value) for _, figures in named for value in (figures.difference, figures.tolerance)
    ]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def height(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low), 1)

    width = (RIGHT - LEFT) / len(named)
    points, line = [], []
    for position, (name, figures) in enumerate(named):
        left = LEFT + position * width
        y = height(_power(figures.difference))
        points.append(
            Point(round(left + width / 2, 1), y, _label(name, figures), figures.is_beyond_tolerance)
        )
        line += [f"{x:.1f},{height(_power(figures.tolerance))}" for x in (left, left + width)]
    ticks = [
        (height(power), share(10.0**power)) for power in range(low, high + 1, (high - low) // 6 + 1)
    ]
    return Plot(title, points, " ".join(line), ticks, ends)


def by_update(comparison: Comparison) -> Plot | None:
    named = []
    for index in range(comparison.updates):
        row = max(
            comparison.rows,
            key=lambda one: _nearness(_series(comparison, one)[index]),
            default=None,
        )
        if row and (figures := _series(comparison, row)[index]):
            named.append((f"update {index + 1}, {row.name}", figures))
    if len(named) < 2:
        return None
    ends = named[0][0].partition(",")[0], named[-1][0].partition(",")[0]
    return _plot("By update, for the weight that fares worst", named, ends)


def by_weight(comparison: Comparison) -> Plot | None:
    named = []
    for row in _shown_rows(comparison) if comparison.updates else ():
        if figures := _series(comparison, row)[-1]:
            named.append((row.name, figures))
    if not named:
        return None
    return _plot(
        f"By weight, in update {comparison.updates}", named, ("first weight", "last weight")
    )


def _shown_rows(comparison: Comparison) -> list[Row]:
    """In the model's order. Of very many, those that come nearest to their tolerance."""
    rows = [row for row in comparison.rows if any(_series(comparison, row))]
    ranked = sorted(
        rows, key=lambda row: max(map(_nearness, _series(comparison, row))), reverse=True
    )
    kept = {row.name for row in ranked[:_MOST_ROWS]}
    return [row for row in rows if row.name in kept]


def shown_updates(comparison: Comparison) -> range:
    return range(1, comparison.updates + 1)[-_MOST_UPDATES:]


def grid(comparison: Comparison) -> list[tuple[str, list[Cell]]]:
    found = []
    for row in _shown_rows(comparison):
        series = _series(comparison, row)
        found.append(
            (row.name, [_cell(number, series[number - 1]) for number in shown_updates(comparison)])
        )
    return found


def _cell(update: int, figures: Difference | None) -> Cell:
    if figures is None:
        return Cell(f"update {update}: nothing to compare", "none")
    nearness = _nearness(figures)
    if figures.is_beyond_tolerance:
        return Cell(
            _label(f"update {update}", figures), "far" if nearness > 10 else "beyond", figures
        )
    return Cell(
        _label(f"update {update}", figures), "near" if nearness > 0.1 else "within", figures
    )

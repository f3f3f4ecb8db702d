"""Where the lines and cells of a comparison's plots go."""

import math
from typing import NamedTuple

from gradsan.model.comparison import Comparison, Difference, Row
from gradsan.report.comparison import series_of, share

# The edges of the plotting area, in the SVG's units.
LEFT = 56
RIGHT = 410
TOP = 12
BOTTOM = 160
# The logarithmic axis ends here. Zero is drawn at the bottom, and what is not finite at the top.
_SMALLEST = 1e-9
_LARGEST = 1e3
_MOST_ROWS = 400
_MOST_UPDATES = 100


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
    return series_of(comparison, row)[: comparison.updates]


def _nearness(figures: Difference | None) -> float:
    if figures is None:
        return -1.0
    if figures.difference is None or not figures.tolerance:
        return math.inf
    return figures.difference / figures.tolerance


def _label(name: str, figures: Difference) -> str:
    return f"{name}: difference {share(figures.difference)}, tolerance {share(figures.tolerance)}"


def _power(value: float | None) -> float:
    if value is None:
        value = _LARGEST
    return math.log10(min(max(value, _SMALLEST), _LARGEST))


def _plot(title: str, named: list[tuple[str, Difference]], ends: tuple[str, str]) -> Plot:
    powers = []
    for _, figures in named:
        powers += [_power(figures.difference), _power(figures.tolerance)]
    low = math.floor(min(powers))
    high = math.floor(max(powers)) + 1

    def height(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low), 1)

    width = (RIGHT - LEFT) / len(named)
    points = []
    tolerances = []
    for position, (name, figures) in enumerate(named):
        left = LEFT + position * width
        x = round(left + width / 2, 1)
        y = height(_power(figures.difference))
        points.append(Point(x, y, _label(name, figures), figures.is_beyond_tolerance))
        level = height(_power(figures.tolerance))
        tolerances += [f"{left:.1f},{level}", f"{left + width:.1f},{level}"]
    stride = (high - low) // 6 + 1
    ticks = [(height(power), share(10.0**power)) for power in range(low, high + 1, stride)]
    return Plot(title, points, " ".join(tolerances), ticks, ends)


def by_update(comparison: Comparison) -> Plot | None:
    if not comparison.rows:
        return None
    named = []
    updates = []
    for index in range(comparison.updates):
        worst = max(comparison.rows, key=lambda row: _nearness(_series(comparison, row)[index]))
        if figures := _series(comparison, worst)[index]:
            update = f"update {index + 1}"
            updates.append(update)
            named.append((f"{update}, {worst.name}", figures))
    if len(named) < 2:
        return None
    return _plot("By update, for the weight that fares worst", named, (updates[0], updates[-1]))


def by_weight(comparison: Comparison) -> Plot | None:
    named = []
    for row in _shown_rows(comparison):
        if figures := _series(comparison, row)[-1]:
            named.append((row.name, figures))
    if not named:
        return None
    title = f"By weight, in update {comparison.updates}"
    return _plot(title, named, ("first weight", "last weight"))


def _shown_rows(comparison: Comparison) -> list[Row]:
    """The rows with figures, in order. Of very many, those nearest to their tolerance."""

    def worst(row: Row) -> float:
        return max(map(_nearness, _series(comparison, row)))

    rows = [row for row in comparison.rows if any(_series(comparison, row))]
    kept = {row.name for row in sorted(rows, key=worst, reverse=True)[:_MOST_ROWS]}
    return [row for row in rows if row.name in kept]


def shown_updates(comparison: Comparison) -> range:
    return range(1, comparison.updates + 1)[-_MOST_UPDATES:]


def grid(comparison: Comparison) -> list[tuple[str, list[Cell]]]:
    rows = []
    for row in _shown_rows(comparison):
        series = _series(comparison, row)
        cells = [_cell(update, series[update - 1]) for update in shown_updates(comparison)]
        rows.append((row.name, cells))
    return rows


def _cell(update: int, figures: Difference | None) -> Cell:
    if figures is None:
        return Cell(f"update {update}: nothing to compare", "none")
    nearness = _nearness(figures)
    if figures.is_beyond_tolerance:
        shade = "far" if nearness > 10 else "beyond"
    else:
        shade = "near" if nearness > 0.1 else "within"
    return Cell(_label(f"update {update}", figures), shade, figures)

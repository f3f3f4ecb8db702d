"""A comparison as lines of text."""

from typing import NamedTuple

from gradsan.model import printing
from gradsan.model.comparison import Comparison, Difference, Line, Row
from gradsan.model.words import count
from gradsan.report import text

_MOST_ROWS = 8
VERDICTS = {True: "same", False: "different", None: "no verdict"}
_STYLES = {True: "bold green", False: "bold red", None: "bold yellow"}


class Entry(NamedTuple):
    name: str
    update: int
    figures: Difference


def share(value: float | None) -> str:
    if value is None:
        return "not finite"
    if value >= 0.1:
        return f"{value:,.0%}"
    if value >= 0.001:
        return f"{value * 100:.2g}%"
    return f"{value:.1e}" if value else "0"


def series_of(comparison: Comparison, row: Row) -> list[Difference | None]:
    """A weight's figures for each update: those of its change, or those of its gradient."""
    return row.changes if comparison.what == "update" else row.gradients


def entries(comparison: Comparison) -> list[Entry]:
    """The weights that differ, from the input to the loss. If none does, the nearest miss."""
    if comparison.same:
        return _nearest_miss(comparison)
    if not comparison.update:
        return []
    names = set(comparison.parameters)
    differing = []
    for row in comparison.rows:
        if row.name in names and (figures := series_of(comparison, row)[comparison.update - 1]):
            differing.append(Entry(row.name, comparison.update, figures))
    return differing


def _nearest_miss(comparison: Comparison) -> list[Entry]:
    misses = []
    for row in comparison.rows:
        for update, figures in enumerate(row.gradients[: comparison.updates], 1):
            # A gradient that is zero but for rounding has a tolerance over 100%, and says nothing.
            if figures and 0 < figures.tolerance < 1:
                misses.append(Entry(row.name, update, figures))
    misses.sort(key=_share_of_tolerance, reverse=True)
    return misses[:1]


def _share_of_tolerance(entry: Entry) -> float:
    return (entry.figures.difference or 0) / entry.figures.tolerance


def table_title(comparison: Comparison) -> str:
    if comparison.same:
        return "The gradient that comes nearest to its tolerance"
    what = "change" if comparison.what == "update" else "gradient"
    weights = count(len(comparison.rows), "weight")
    return f"The {what} differs for {len(comparison.parameters):,} of {weights}"


def tolerance_sentence(comparison: Comparison) -> str:
    if comparison.noise_is_measured:
        return (
            "The tolerance is a few times what one of the runs changes by"
            " when its weights are rounded otherwise."
        )
    return "The tolerance is the rounding of float32, which needs no further run to explain it."


def place(line: Line) -> str:
    function = line.site.function.removesuffix("<module>")
    return f"{line.site} in {function}" if function else str(line.site)


def _table(comparison: Comparison) -> list[text.Line]:
    shown = entries(comparison)
    if not shown:
        return []
    half = _MOST_ROWS // 2
    hidden = len(shown) - _MOST_ROWS
    if hidden > 0:
        del shown[half:-half]
    width = max(len("weight"), *(len(entry.name) for entry in shown))
    lines: list[text.Line] = [[(f"  {table_title(comparison)}:", "")]]
    lines.append([(f"    {'weight':{width}}   update   difference   tolerance", "dim")])
    for position, (name, update, figures) in enumerate(shown):
        if position == half and hidden > 0:
            lines.append([(f"    ... {hidden:,} more", "dim")])
        difference = share(figures.difference)
        tolerance = share(figures.tolerance)
        lines.append([(f"    {name:{width}}   {update:6}   {difference:>10}   {tolerance:>9}", "")])
    return [*lines, []]


def _places(comparison: Comparison) -> list[text.Line]:
    if not comparison.lines:
        return []
    heading = "  They part at:" if comparison.same is False else "  Seen at:"
    lines: list[text.Line] = [[(heading, "")]]
    for line in comparison.lines:
        remark = f"   ({line.remark})" if line.remark else ""
        lines.append([(f"    {line.side:8}", "bold"), (place(line), "cyan"), (remark, "dim")])
        if line.source:
            lines.append([(f"{'':12}{line.source}", "")])
    return [*lines, []]


def lines_of(comparison: Comparison) -> list[text.Line]:
    verdict = VERDICTS[comparison.same], _STYLES[comparison.same]
    lines: list[text.Line] = [[verdict, (f": {comparison.message}", "bold")], []]
    for side, label in (("first", comparison.first), ("second", comparison.second)):
        if label:
            lines.append([(f"  {side:8}", "bold"), (label, "")])
    lines += [[], *_table(comparison), *_places(comparison)]
    if comparison.output:
        lines.append([("  Its last output:", "")])
        lines += [[(f"    {line}", "dim")] for line in comparison.output]
        lines.append([])
    for hint in comparison.hints:
        lines += text.paragraph("how" if comparison.same is False else "try", hint, "bold green")
    for note in comparison.notes:
        lines += text.paragraph("note", note)
    if entries(comparison):
        lines += text.paragraph("note", tolerance_sentence(comparison))
    if not lines[-1]:
        lines.pop()
    return lines


@printing.as_text.register
def comparison_text(comparison: Comparison) -> str:
    return text.plain(lines_of(comparison))

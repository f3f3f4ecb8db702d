"""A comparison as lines of text."""

from typing import NamedTuple

from gradsan.model import printing
from gradsan.model.comparison import Comparison, Difference, Line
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
    return f"{value * 100:.2g}%" if value >= 0.001 else f"{value:.1e}" if value else "0"


def entries(comparison: Comparison) -> list[Entry]:
    """If the runs differ, the weights that do, from the input to the loss. Otherwise the nearest miss."""
    if comparison.same:
        return _nearest_miss(comparison)
    found = []
    differing = set(comparison.parameters)
    for row in comparison.rows:
        if comparison.update and row.name in differing:
            series = row.changes if comparison.what == "update" else row.gradients
            if figures := series[comparison.update - 1]:
                found.append(Entry(row.name, comparison.update, figures))
    return found


def _nearest_miss(comparison: Comparison) -> list[Entry]:
    """A gradient that is zero but for rounding has a tolerance of over 100%, and would say nothing."""
    found = [
        Entry(row.name, number, figures)
        for row in comparison.rows
        for number, figures in enumerate(row.gradients[: comparison.updates], 1)
        if figures and 0 < figures.tolerance < 1
    ]
    found.sort(
        key=lambda entry: (entry.figures.difference or 0) / entry.figures.tolerance, reverse=True
    )
    return found[:1]


def table_title(comparison: Comparison) -> str:
    if comparison.same:
        return "The gradient that comes nearest to its tolerance"
    what = "change" if comparison.what == "update" else "gradient"
    return f"The {what} differs for {len(comparison.parameters):,} of {count(len(comparison.rows), 'weight')}"


def tolerance_sentence(comparison: Comparison) -> str:
    if comparison.noise_is_measured:
        return "The tolerance is a few times what one of the runs changes by when its weights are rounded otherwise."
    return "The tolerance is the rounding of float32, which needs no further run to explain it."


def place(line: Line) -> str:
    function = line.site.function.removesuffix("<module>")
    return f"{line.site} in {function}" if function else str(line.site)


def _table(comparison: Comparison) -> list[text.Line]:
    found = entries(comparison)
    if not found:
        return []
    shown = (
        found
        if len(found) <= _MOST_ROWS
        else [*found[: _MOST_ROWS // 2], *found[-_MOST_ROWS // 2 :]]
    )
    width = max(len("weight"), *(len(entry.name) for entry in shown))
    lines: list[text.Line] = [[(f"  {table_title(comparison)}:", "")]]
    lines.append([(f"    {'weight':{width}}   update   difference   tolerance", "dim")])
    for position, (name, update, figures) in enumerate(shown):
        if position == _MOST_ROWS // 2 and len(found) > _MOST_ROWS:
            lines.append([(f"    ... {len(found) - _MOST_ROWS:,} more", "dim")])
        difference, tolerance = share(figures.difference), share(figures.tolerance)
        lines.append([(f"    {name:{width}}   {update:6}   {difference:>10}   {tolerance:>9}", "")])
    return [*lines, []]


def _places(comparison: Comparison) -> list[text.Line]:
    if not comparison.lines:
        return []
    lines: list[text.Line] = [
        [("  They part at:" if comparison.same is False else "  Seen at:", "")]
    ]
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
    return lines if lines[-1] else lines[:-1]


@printing.as_text.register
def comparison_text(comparison: Comparison) -> str:
    return text.plain(lines_of(comparison))

"""The memory and the gradients as tables, for the terminal and for the page."""

from typing import NamedTuple

from gradsan.model import printing
from gradsan.model.finding import Report
from gradsan.model.gradients import FROZEN, NOT_FINITE, Gradients, Layer
from gradsan.model.memory import Memory, Row
from gradsan.model.words import dimensions, size
from gradsan.report.text import Line, plain

_ROWS_IN_TEXT = 8
_SLOTS = {
    "self": "input",
    "result": "result",
    "mat1": "input",
    "mat2": "second input",
    "other": "second input",
}


class Fold(NamedTuple):
    """Hidden rows, and the one row that stands for them. On the page it can be opened."""

    summary: list[str]
    rows: list[list[str]]


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    """The first cell is a name and the last a remark; the others are numbers."""
    shares: list[float]
    fold: Fold | None = None


def _share(part: int, whole: int) -> str:
    share = part / max(whole, 1)
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _largest_part(row: Row) -> str:
    saved = row.tensors[0]
    slot = _SLOTS.get(saved.name, saved.name)
    words = f"{saved.op} saves its {slot}: {saved.dtype} {dimensions(saved.shape)}"
    if saved.count > 1:
        words += f", {saved.count:,} times"
    share = _share(saved.bytes, row.bytes)
    return words if share == "100%" else f"{words} ({share} of this row)"


def _cells(row: Row, total: int) -> list[str]:
    numbers = [size(row.bytes), _share(row.bytes, total)]
    if row.blocks:
        return [f"{row.name} ({row.source})", *numbers, f"all {row.blocks:,} together"]
    remarks = [row.source] if row.source else []
    if row.tensors:
        remarks.append(_largest_part(row))
    return [row.name, *numbers, "\n".join(remarks)]


def _table(title: str, columns: list[str], rows: list[Row], total: int, most: int) -> Table:
    """A table of rows that add up to the total. Those past the first `most` are folded."""
    fold = None
    if len(rows) > most + 1:
        hidden = rows[most:]
        rows = rows[:most]
        summary = Row(f"{len(hidden):,} more", sum(row.bytes for row in hidden))
        fold = Fold(_cells(summary, total), [_cells(row, total) for row in hidden])
    cells = [_cells(row, total) for row in rows]
    shares = [row.bytes / max(total, 1) for row in rows]
    return Table(title, columns, cells, shares, fold)


def _overlapping(title: str, columns: list[str], rows: list[Row], total: int, most: int) -> Table:
    """A table of modules that may lie inside each other, so that a sum would mean nothing."""
    table = _table(title, columns, rows, total, most)
    if table.fold:
        table.fold.summary[1:3] = ["", ""]
    return table


def _columns(name: str) -> list[str]:
    return [name, "saved", "share", "largest part"]


def _outliving(row: Row) -> list[str]:
    growth = f"grows by {size(row.bytes_per_step)} a step" if row.bytes_per_step else ""
    return [row.name, size(row.bytes), growth]


def memory_headline(memory: Memory) -> str:
    when = f"At its peak, in step {memory.step}, the graph" if memory.step else "The graph"
    return (
        f"{when} keeps {size(memory.saved_bytes)} for backward."
        f" Parameters take {size(memory.parameter_bytes)}, gradients {size(memory.gradient_bytes)}"
        f" and optimizer state {size(memory.optimizer_bytes)}."
    )


def memory_tables(memory: Memory, most: int) -> list[Table]:
    total = memory.saved_bytes
    by_module = "By module, inferred" if memory.modules_inferred else "By module"
    repeated = "Repeated modules, with all that is inside them"
    checkpointing = "Checkpointing one module would release about"
    tables = [
        _table("By line", _columns("line"), memory.by_line, total, most),
        _overlapping(repeated, ["modules", "saved", "share", ""], memory.repeated, total, most),
        _table(by_module, _columns("module"), memory.by_module, total, most),
        _table("By op", _columns("op"), memory.by_op, total, most),
        _overlapping(
            checkpointing,
            ["module", "released", "share", ""],
            memory.checkpointing,
            total,
            most // 2,
        ),
        Table(
            "Still held after the backward pass",
            ["variable", "held", ""],
            [*map(_outliving, memory.outliving)],
            [],
        ),
    ]
    return [table for table in tables if table.rows]


def gradients_caption(gradients: Gradients) -> str:
    caption = "Gradients"
    if gradients.step:
        caption += f" in step {gradients.step}, the last that was sampled,"
    caption += " from the input down to the loss."
    if gradients.batches > 1:
        caption += f" That step is one update, from {gradients.batches:,} accumulated batches."
    return caption


def _layer(row: Layer) -> list[str]:
    name = f"{row.name} ({row.kind})" if row.kind != row.name else row.name
    remarks = [row.mark]
    if row.reason in (FROZEN, NOT_FINITE):
        remarks.append(row.reason)
    elif row.reason:
        remarks.append(f"no gradient: {row.reason}")
    if row.stuck:
        remarks.append(f"did not move: {row.stuck}")
    numbers = [_number(row.norm, ".2e"), _number(row.update, ".1e"), _number(row.zeros, ".0%")]
    return [name, *numbers, "\n".join(filter(None, remarks))]


def _number(number: float | None, form: str) -> str:
    if number is None:
        return "-"
    if number == 0 and "e" in form:
        return "0"
    return format(number, form)


def gradients_table(gradients: Gradients) -> Table:
    columns = ["layer", "norm", "update/weights", "zeros", ""]
    frozen = [_layer(row) for row in gradients.rows if row.reason == FROZEN]
    if len(frozen) < 2:
        return Table("", columns, list(map(_layer, gradients.rows)), [])
    others = [_layer(row) for row in gradients.rows if row.reason != FROZEN]
    fold = Fold([f"{len(frozen):,} frozen layers", "", "", "", ""], frozen)
    return Table("", columns, others, [], fold)


def _lines(table: Table) -> list[Line]:
    rows = [table.columns, *table.rows]
    if table.fold:
        rows.append(table.fold.summary)
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    lines: list[Line] = []
    if table.title:
        lines.append([(table.title, "bold")])
    for row in rows:
        name, *numbers, remarks = row
        start = "  ".join(["", name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), ""])
        style = "dim" if row is table.columns else ""
        for remark in remarks.split("\n"):
            lines.append([(start, style), (remark, style or "cyan")])
            start = " " * len(start)
    return [*lines, []]


def lines_of(view: Memory | Gradients) -> list[Line]:
    lines: list[Line]
    if isinstance(view, Memory):
        lines = [[(memory_headline(view), "bold")], []]
        for table in memory_tables(view, _ROWS_IN_TEXT):
            lines += _lines(table)
    else:
        style = "bold yellow" if view.problem else "bold"
        lines = [[(sentence, style)] for sentence in view.conclusions]
        if view.rows:
            lines += [[(gradients_caption(view), "")], [], *_lines(gradients_table(view))]
    for note in view.notes:
        lines += [[(note, "dim")], []]
    return lines


@printing.as_text.register(Memory)
@printing.as_text.register(Gradients)
def as_text(view: Memory | Gradients) -> str:
    return plain(lines_of(view)).rstrip()


def of_report(report: Report) -> list[Line]:
    lines: list[Line] = []
    for view in (report.memory, report.gradients):
        if view:
            lines += [[], *lines_of(view)]
    return lines


def out_of_memory_note(memory: Memory) -> str:
    lines: list[Line] = [[], [(f"gradsan: {memory_headline(memory)}", "")]]
    table = _table("", _columns("line"), memory.by_line, memory.saved_bytes, _ROWS_IN_TEXT)
    if table.rows:
        lines += _lines(table)
    advice = "`gradsan memory` with a smaller batch shows the modules, and what to checkpoint."
    lines.append([(advice, "")])
    return plain(lines)

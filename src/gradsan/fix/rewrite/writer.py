"""Carries out the intents for one file."""

import ast
from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst

from gradsan.fix.rewrite import layout, modules, statements
from gradsan.fix.rewrite.contents import UnwritableError
from gradsan.fix.rewrite.layout import Lines
from gradsan.fix.rewrite.reader import Mark, Reader
from gradsan.fix.rewrite.statements import GONE, Change
from gradsan.model.finding import Edit
from gradsan.model.intent import ON_STATEMENTS, Intent
from gradsan.source import syntax
from gradsan.source.files import SourceFile


def edits_for(source: SourceFile, intents: Sequence[Intent]) -> list[Edit]:
    """Gives no edits if the intents contradict each other, or libcst cannot handle the code."""
    try:
        return _Writer(source).edits(intents)
    except (UnwritableError, cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
        return []


class _Stretch(NamedTuple):
    """Lines of the file, and the rows of text that replace them."""

    first: int
    last: int
    rows: list[str]


class _Writer:
    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self.reader = Reader(source)
        self.changes: dict[ast.AST, Change] = {}

    def edits(self, intents: Sequence[Intent]) -> list[Edit]:
        targets = []
        on_expressions = []
        for intent in intents:
            is_statement = intent.action in ON_STATEMENTS
            target = self.reader.find(intent.span, is_statement=is_statement)
            targets.append(target)
            if is_statement:
                self._note(target, intent.action, intent.code)
            else:
                on_expressions.append((target, intent.action, intent.code))
        marks = self.reader.marks(on_expressions)
        for module, places in self.reader.missing.items():
            action, anchor = modules.place_for_import(min(places, key=syntax.start))
            self._note(anchor, action, f"import {module}")
        self._check_and_complete(targets)
        return list(map(self._edit, self._stretches(targets, marks)))

    def _note(self, target: ast.AST, action: str, code: str) -> None:
        change = self.changes.setdefault(target, Change())
        new = self.reader.statements(code, target)
        if action == "before":
            change.before += new
        elif action == "after":
            change.after += new
        elif action == "unwrap":
            change.unwraps = True
        elif change.instead is None:
            change.instead = new
        else:
            raise UnwritableError

    def _check_and_complete(self, targets: Sequence[ast.AST]) -> None:
        """Refuses an edit inside a replaced statement, and puts `pass` into an emptied block."""
        gone = {node for node, change in self.changes.items() if change.instead is not None}
        for target in targets:
            if not gone.isdisjoint(syntax.ancestors(target)):
                raise UnwritableError
        for node, change in self.changes.items():
            assert isinstance(node, ast.stmt)
            change.is_moved = node in self.reader.quoted
            if all(map(self._leaves_nothing, syntax.block(node))):
                change.instead = [cst.SimpleStatementLine([cst.Pass()])]

    def _leaves_nothing(self, statement: ast.stmt) -> bool:
        change = self.changes.get(statement)
        if change is None or change.before or change.after:
            return False
        return change.instead == []

    def _stretches(self, targets: Sequence[ast.AST], marks: list[Mark]) -> list[_Stretch]:
        """Rewrites the lines around each target. Stretches that touch become one."""
        touched = map(layout.lines_around, [*targets, *self.changes])
        stretches: list[_Stretch] = []
        for lines in sorted(touched, key=lambda lines: (lines.first, -lines.last)):
            if stretches and lines.first <= stretches[-1].last:
                continue  # they were rewritten with the statement around them
            rows = self._rows(lines, self.reader.parse(lines, marks))
            if stretches and lines.first == stretches[-1].last + 1:
                above = stretches.pop()
                stretches.append(_Stretch(above.first, lines.last, above.rows + rows))
            else:
                stretches.append(_Stretch(lines.first, lines.last, rows))
        return stretches

    def _rows(self, lines: Lines, parsed: statements.Statements) -> list[str]:
        tree = cst.Module(parsed)
        pairs = zip(layout.in_order(lines.statements), statements.in_order(tree), strict=True)
        changes = {new: self.changes[old] for old, new in pairs if old in self.changes}
        body = tree.visit(statements.Changer(changes)).body
        indent = layout.indent_of(self.source, lines.statements[0].lineno)
        if indent:  # libcst indents only inside a block, whose header is then cut off again
            body = [cst.If(cst.Name("_"), cst.IndentedBlock(body, indent=indent))]
        unit = layout.indent_unit(self.source)
        module = cst.Module(body, default_indent=unit, default_newline=self.source.newline)
        rows = SourceFile("", module.code).lines
        if indent:
            del rows[0]
        return [row for row in rows if row.strip() != GONE]

    def _edit(self, stretch: _Stretch) -> Edit:
        source = self.source
        first, last, rows = stretch
        if not rows and first > 1 and last < len(source.lines):
            neighbours = source.line(first - 1) + source.line(last + 1)
            if not neighbours.strip():
                last += 1  # one blank line is enough
        text = "".join(rows)
        if not source.lines[last - 1].endswith(("\n", "\r")):
            text = text.removesuffix(source.newline)
        return _smallest_edit(source, source.starts[first - 1], source.starts[last], text)


def _smallest_edit(source: SourceFile, start: int, end: int, new: str) -> Edit:
    old = source.text[start:end]
    head = layout.common_start(old, new)
    tail = layout.common_start(old[head:][::-1], new[head:][::-1])
    return Edit(source.path, start + head, end - tail, new[head : len(new) - tail])

"""Carries out the intents for one file."""

import ast
from collections.abc import Sequence

import libcst as cst

from gradsan.fix.rewrite import layout, modules, statements
from gradsan.fix.rewrite.contents import UnwritableError
from gradsan.fix.rewrite.layout import Lines
from gradsan.fix.rewrite.reader import Reader
from gradsan.fix.rewrite.statements import GONE, Change
from gradsan.model.finding import Edit
from gradsan.model.intent import ON_STATEMENTS, Intent
from gradsan.source import syntax
from gradsan.source.files import SourceFile


def edits_for(source: SourceFile, intents: Sequence[Intent]) -> list[Edit]:
    """None at all if the intents contradict each other, or if libcst cannot handle the code that they touch."""
    try:
        return _Writer(source).edits(intents)
    except (UnwritableError, cst.ParserSyntaxError, cst.CSTValidationError, RecursionError):
        return []


class _Writer:
    def __init__(self, source: SourceFile) -> None:
        self.source, self.reader = source, Reader(source)
        self.changes: dict[ast.AST, Change] = {}

    def edits(self, intents: Sequence[Intent]) -> list[Edit]:
        targets = [
            self.reader.find(one.span, is_statement=one.action in ON_STATEMENTS) for one in intents
        ]
        inner: list[tuple[ast.AST, Intent]] = []
        for target, intent in zip(targets, intents, strict=True):
            if intent.action in ON_STATEMENTS:
                self._note(target, intent.action, intent.code)
            else:
                inner.append((target, intent))
        marks = self.reader.marks([(target, one.action, one.code) for target, one in inner])
        for module, places in self.reader.missing.items():
            action, anchor = modules.place_for_import(min(places, key=syntax.start))
            self._note(anchor, action, f"import {module}")
        self._check_and_complete(targets)
        every = sorted(
            map(layout.lines_around, [*targets, *self.changes]),
            key=lambda one: (one.first, -one.last),
        )
        written: list[tuple[int, int, list[str]]] = []
        for lines in every:
            if not written or lines.first > written[-1][1]:  # else it is inside the last
                first, rows = lines.first, self._text(lines, self.reader.parse(lines, marks))
                if written and written[-1][1] + 1 == first:
                    first, _, above = written.pop()
                    rows = above + rows
                written.append((first, lines.last, rows))
        return [self._edit(*one) for one in written]

    def _note(self, target: ast.AST, action: str, code: str) -> None:
        change, new = (
            self.changes.setdefault(target, Change()),
            self.reader.statements(code, target),
        )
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
        gone = {node for node, change in self.changes.items() if change.instead is not None}
        if any(not gone.isdisjoint(syntax.ancestors(target)) for target in targets):
            raise UnwritableError
        for node, change in self.changes.items():
            assert isinstance(node, ast.stmt)
            change.is_moved = node in self.reader.quoted
            block = [self.changes.get(other) for other in syntax.block(node)]
            if all(one and one.instead == [] and not (one.before or one.after) for one in block):
                change.instead = [cst.SimpleStatementLine([cst.Pass()])]

    def _text(self, lines: Lines, parsed: statements.Statements) -> list[str]:
        tree = cst.Module(parsed)
        pairs = zip(layout.in_order(lines.statements), statements.in_order(tree), strict=True)
        changed = tree.visit(
            statements.Changer(
                {new: self.changes[old] for old, new in pairs if old in self.changes}
            )
        )
        indent = layout.indent_of(self.source, lines.statements[0].lineno)
        body = (
            [cst.If(cst.Name("_"), cst.IndentedBlock(changed.body, indent=indent))]
            if indent
            else changed.body
        )
        module = cst.Module(
            body,
            default_indent=layout.indent_unit(self.source),
            default_newline=self.source.newline,
        )
        rows = SourceFile("", module.code).lines[bool(indent) :]
        return [row for row in rows if row.strip() != GONE]

    def _edit(self, first: int, last: int, rows: list[str]) -> Edit:
        source, text = self.source, "".join(rows)
        if not rows and first > 1 and last < len(source.lines):
            last += not (
                source.line(first - 1).strip() or source.line(last + 1).strip()
            )  # one blank line is enough
        if not source.lines[last - 1].endswith(("\n", "\r")):
            text = text.removesuffix(source.newline)
        start, end = source.starts[first - 1], source.starts[last]
        return _trimmed(Edit(source.path, start, end, text), source.text[start:end])


def _common(a: str, b: str) -> int:
    return next(
        (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def _trimmed(edit: Edit, old: str) -> Edit:
    head = _common(old, edit.text)
    tail = _common(old[head:][::-1], edit.text[head:][::-1])
    return Edit(
        edit.file, edit.start + head, edit.end - tail, edit.text[head : len(edit.text) - tail]
    )

"""Adds, removes and replaces statements in a syntax tree, and keeps their comments."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import libcst as cst

GONE = "_gradsan_gone"
"""A statement that only carries the comments of a removed one. Its line is cut from the text."""
Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement
Statements = list[Statement]
Small = cst.BaseSmallStatement


@dataclass
class Change:
    before: Statements = field(default_factory=list)
    after: Statements = field(default_factory=list)
    instead: Statements | None = None
    unwraps: bool = False
    is_moved: bool = False
    """Its comments go with a quote of it."""


def with_leading(statements: Statements, lines: Sequence[cst.EmptyLine]) -> Statements:
    first = statements[0]
    return [first.with_changes(leading_lines=[*lines, *first.leading_lines]), *statements[1:]]


def _changed(own: Statement, change: Change) -> Statements:
    # What lies above the last blank line belongs to the place, and not to the statement.
    split = max((i + 1 for i, line in enumerate(own.leading_lines) if not line.comment), default=0)
    above, comments = own.leading_lines[:split], list(own.leading_lines[split:])
    middle: Statements = [own.with_changes(leading_lines=comments)]
    if change.unwraps and isinstance(own, cst.BaseCompoundStatement):
        block = own.body
        if isinstance(block, cst.IndentedBlock):
            comments += [cst.EmptyLine(comment=block.header.comment)] * bool(block.header.comment)
            middle = [one for one in block.body if isinstance(one, Statement)]
        else:
            suite = cst.ensure_type(block, cst.SimpleStatementSuite)
            middle = [
                cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)
            ]
        middle = with_leading(middle, comments)
    elif change.instead is not None:
        middle = list(change.instead) or [cst.SimpleStatementLine([cst.Expr(cst.Name(GONE))])]
        ending = own.trailing_whitespace if isinstance(own, cst.SimpleStatementLine) else None
        if ending and ending.comment and not change.is_moved:
            last = middle[-1]
            if (
                change.instead
                and isinstance(last, cst.SimpleStatementLine)
                and not last.trailing_whitespace.comment
            ):
                middle[-1] = last.with_changes(trailing_whitespace=ending)
            else:
                comments.append(cst.EmptyLine(comment=ending.comment))
        middle = middle if change.is_moved else with_leading(middle, comments)
    return with_leading([*change.before, *middle, *change.after], above)


class Changer(cst.CSTTransformer):
    def __init__(self, changes: dict[cst.CSTNode, Change]) -> None:
        self.changes = changes

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Any:
        old, new = original_node, updated_node
        if isinstance(new, cst.BaseCompoundStatement) and old in self.changes:
            return cst.FlattenSentinel(_changed(new, self.changes[old]))
        if not isinstance(old, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            return new
        assert isinstance(new, cst.SimpleStatementLine | cst.SimpleStatementSuite)
        changes = [self.changes.get(small) for small in old.body]
        if not any(changes):
            return new
        lines = _split(new, changes)
        return (
            cst.IndentedBlock(lines)
            if isinstance(old, cst.SimpleStatementSuite)
            else cst.FlattenSentinel(lines)
        )


def _split(
    line: cst.SimpleStatementLine | cst.SimpleStatementSuite, changes: list[Change | None]
) -> Statements:
    """Of `a; b; c`, a statement that changes gets a line of its own."""
    runs = [
        list(run)
        for _, run in groupby(zip(changes, line.body, strict=True), key=lambda pair: id(pair[0]))
    ]
    result: Statements = []
    for run in runs:
        change, body = run[0][0], [small for _, small in run]
        own = cst.SimpleStatementLine(
            [*body[:-1], body[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)]
        )
        if run is runs[0] and isinstance(line, cst.SimpleStatementLine):
            own = own.with_changes(leading_lines=line.leading_lines)
        if run is runs[-1]:
            own = own.with_changes(trailing_whitespace=line.trailing_whitespace)
        result += _changed(own, change) if change else [own]
    return result


def in_order(tree: cst.CSTNode) -> list[cst.CSTNode]:
    """The nodes that `ast` calls statements, as they stand in the text."""
    found: list[cst.CSTNode] = []

    class Finder(cst.CSTVisitor):
        def on_visit(self, node: cst.CSTNode) -> bool:
            if isinstance(node, Small | cst.BaseCompoundStatement):
                found.append(node)
            return not isinstance(node, Small | cst.BaseExpression)

    tree.visit(Finder())
    return found

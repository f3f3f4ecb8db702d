"""Adds, removes and replaces statements in a syntax tree, and keeps their comments."""

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    """The statement is quoted somewhere else, and its comments go there with it."""


def with_leading(statements: Statements, lines: Sequence[cst.EmptyLine]) -> Statements:
    first = statements[0]
    return [first.with_changes(leading_lines=[*lines, *first.leading_lines]), *statements[1:]]


def body_of(block: cst.IndentedBlock) -> Statements:
    return [item for item in block.body if isinstance(item, Statement)]


def _changed(statement: Statement, change: Change) -> Statements:
    # What lies above the last blank line belongs to the place, and not to the statement.
    above = list(statement.leading_lines)
    comments: list[cst.EmptyLine] = []
    while above and above[-1].comment:
        comments.insert(0, above.pop())
    if change.unwraps and isinstance(statement, cst.BaseCompoundStatement):
        middle = _unwrapped(statement.body, comments)
    elif change.instead is None:
        middle = [statement.with_changes(leading_lines=comments)]
    else:
        middle = list(change.instead) or [cst.SimpleStatementLine([cst.Expr(cst.Name(GONE))])]
        if not change.is_moved:
            middle = _with_comments_of(statement, middle, comments, is_removed=not change.instead)
    return with_leading([*change.before, *middle, *change.after], above)


def _unwrapped(block: cst.BaseSuite, comments: list[cst.EmptyLine]) -> Statements:
    if isinstance(block, cst.IndentedBlock):
        if block.header.comment:
            comments = [*comments, cst.EmptyLine(comment=block.header.comment)]
        return with_leading(body_of(block), comments)
    suite = cst.ensure_type(block, cst.SimpleStatementSuite)
    line = cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)
    return with_leading([line], comments)


def _with_comments_of(
    old: Statement, new: Statements, comments: list[cst.EmptyLine], *, is_removed: bool
) -> Statements:
    """The comment at the old line's end goes to the end of the new code if it can, else above."""
    if isinstance(old, cst.SimpleStatementLine) and old.trailing_whitespace.comment:
        last = new[-1]
        has_room = (
            isinstance(last, cst.SimpleStatementLine) and not last.trailing_whitespace.comment
        )
        if has_room and not is_removed:
            new = [*new[:-1], last.with_changes(trailing_whitespace=old.trailing_whitespace)]
        else:
            comments = [*comments, cst.EmptyLine(comment=old.trailing_whitespace.comment)]
    return with_leading(new, comments)


class Changer(cst.CSTTransformer):
    def __init__(self, changes: dict[cst.CSTNode, Change]) -> None:
        self.changes = changes

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Any:
        old = original_node
        new = updated_node
        if isinstance(new, cst.BaseCompoundStatement) and old in self.changes:
            return cst.FlattenSentinel(_changed(new, self.changes[old]))
        if not isinstance(old, cst.SimpleStatementLine | cst.SimpleStatementSuite):
            return new
        assert isinstance(new, cst.SimpleStatementLine | cst.SimpleStatementSuite)
        changes = [self.changes.get(small) for small in old.body]
        if not any(changes):
            return new
        lines = _split(new, changes)
        if isinstance(old, cst.SimpleStatementSuite):
            return cst.IndentedBlock(lines)
        return cst.FlattenSentinel(lines)


def _split(
    line: cst.SimpleStatementLine | cst.SimpleStatementSuite, changes: list[Change | None]
) -> Statements:
    """Of `a; b; c`, a statement that changes gets a line of its own."""
    runs: list[tuple[Change | None, list[Small]]] = []
    for change, small in zip(changes, line.body, strict=True):
        if not runs or runs[-1][0] is not change:
            runs.append((change, []))
        runs[-1][1].append(small)
    result: Statements = []
    for position, (change, body) in enumerate(runs):
        body[-1] = body[-1].with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
        part = cst.SimpleStatementLine(body)
        if position == 0 and isinstance(line, cst.SimpleStatementLine):
            part = part.with_changes(leading_lines=line.leading_lines)
        if position == len(runs) - 1:
            part = part.with_changes(trailing_whitespace=line.trailing_whitespace)
        if change:
            result += _changed(part, change)
        else:
            result.append(part)
    return result


def in_order(tree: cst.CSTNode) -> list[cst.CSTNode]:
    """The nodes that `ast` calls statements, as they stand in the text."""
    nodes: list[cst.CSTNode] = []

    class Finder(cst.CSTVisitor):
        def on_visit(self, node: cst.CSTNode) -> bool:
            if isinstance(node, Small | cst.BaseCompoundStatement):
                nodes.append(node)
            return not isinstance(node, Small | cst.BaseExpression)

    tree.visit(Finder())
    return nodes

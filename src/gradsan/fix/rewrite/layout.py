"""How statements lie on the lines of a file.

libcst parses only the lines that change, which keeps long files quick.
"""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from gradsan.source import syntax
from gradsan.source.files import SourceFile, first_line

_SHEBANG_OR_ENCODING = re.compile(r"#!|#.*coding[:=]")


class Lines(NamedTuple):
    """Whole lines that hold whole statements of one block."""

    first: int
    last: int
    statements: list[ast.stmt]


def indent_of(source: SourceFile, line: int) -> str:
    text = source.line(line)
    return text[: len(text) - len(text.lstrip())]


def indent_unit(source: SourceFile) -> str:
    """The indentation of the file's first indented statement."""
    for top in source.tree.body:
        for node in in_order([top]):
            indent = indent_of(source, node.lineno)
            if indent and starts_a_line(node):
                return indent
    return "    "


def starts_a_line(node: ast.stmt) -> bool:
    source = syntax.file_of(node)
    above = source.line(node.lineno - 1)
    is_continued = above.endswith("\\") and "#" not in above
    return not is_continued and not source.line(node.lineno).encode()[: node.col_offset].strip()


def lines_around(node: ast.AST) -> Lines:
    statement = syntax.statement(node)
    # An `elif`, and the body in `if x: f()`, can only be parsed with the statement around them.
    while syntax.is_elif(statement) or not starts_a_line(syntax.block(statement)[0]):
        statement = syntax.statement(syntax.parent(statement) or statement)
    body = syntax.block(statement)
    first = last = body.index(statement)
    while not starts_a_line(body[first]):
        first -= 1
    while last + 1 < len(body) and not starts_a_line(body[last + 1]):
        last += 1
    return Lines(_with_comments(body[first]), syntax.end(body[last])[0], body[first : last + 1])


def _with_comments(node: ast.stmt) -> int:
    """A statement's first line, counting decorators and the comments directly above."""
    source = syntax.file_of(node)
    body = syntax.block(node)
    position = body.index(node)
    previous_end = syntax.end(body[position - 1])[0] if position else 0
    comment = indent_of(source, node.lineno) + "#"
    line = first_line(node)
    while line - 1 > previous_end and source.line(line - 1).startswith(comment):
        if line <= 3 and _SHEBANG_OR_ENCODING.match(source.line(line - 1)):
            break
        line -= 1
    return line


def in_order(statements: list[ast.stmt]) -> list[ast.stmt]:
    """The statements and those inside them, as they stand in the text."""
    inner = []
    for statement in statements:
        inner += syntax.find_all(statement, ast.stmt)
    return sorted(inner, key=syntax.start)


def common_start(old: Sequence[str], new: Sequence[str]) -> int:
    """How many characters, or lines, two texts share at their start."""
    for position, (a, b) in enumerate(zip(old, new, strict=False)):
        if a != b:
            return position
    return min(len(old), len(new))

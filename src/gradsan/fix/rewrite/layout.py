"""How statements lie on the lines of a file. Only the lines that change are parsed, which keeps long files quick."""

import ast
import re
from typing import NamedTuple

from gradsan.source import syntax
from gradsan.source.files import SourceFile

_OF_THE_FILE = re.compile(r"#!|#.*coding[:=]")


class Lines(NamedTuple):
    """Whole lines that hold whole statements of one block."""

    first: int
    last: int
    statements: list[ast.stmt]


def indent_of(source: SourceFile, line: int) -> str:
    text = source.line(line)
    return text[: len(text) - len(text.lstrip())]


def indent_unit(source: SourceFile) -> str:
    inner = (node for top in source.tree.body for node in sorted(ast.walk(top), key=syntax.start))
    heads = (node for node in inner if isinstance(node, ast.stmt) and starts_a_line(node))
    return next(filter(None, (indent_of(source, node.lineno) for node in heads)), "    ")


def starts_a_line(node: ast.stmt) -> bool:
    source = syntax.file_of(node)
    above = source.line(node.lineno - 1)
    is_continued = above.endswith("\\") and "#" not in above
    return not is_continued and not source.line(node.lineno).encode()[: node.col_offset].strip()


def lines_around(node: ast.AST) -> Lines:
    statement = syntax.statement(node)
    while syntax.is_elif(statement) or not starts_a_line(
        syntax.block(statement)[0]
    ):  # as in `if x: f()`
        statement = syntax.statement(syntax.parent(statement) or statement)
    body = syntax.block(statement)
    first = last = body.index(statement)
    while not starts_a_line(body[first]):
        first -= 1
    while last + 1 < len(body) and not starts_a_line(body[last + 1]):
        last += 1
    return Lines(_with_comments(body[first]), syntax.end(body[last])[0], body[first : last + 1])


def _with_comments(node: ast.stmt) -> int:
    """The first line, counting decorators and the comments directly above."""
    source, body = syntax.file_of(node), syntax.block(node)
    line = min(
        [node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))]
    )
    floor = syntax.end(body[place - 1])[0] if (place := body.index(node)) else 0
    mark = indent_of(source, node.lineno) + "#"
    while line - 1 > floor and source.line(line - 1).startswith(mark):
        if line <= 3 and _OF_THE_FILE.match(source.line(line - 1)):
            break
        line -= 1
    return line


def in_order(statements: list[ast.stmt]) -> list[ast.stmt]:
    """With those inside them, as they stand in the text."""
    inner = (
        node
        for statement in statements
        for node in ast.walk(statement)
        if isinstance(node, ast.stmt)
    )
    return sorted(inner, key=syntax.start)

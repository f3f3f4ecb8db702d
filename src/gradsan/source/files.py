"""The text and syntax tree of the code that is running."""

import ast
import hashlib
import io
import linecache
import os
import re
import time
import tokenize
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from types import CodeType
from typing import Any

from gradsan.compat import ignoring_warnings
from gradsan.model.site import Site
from gradsan.source.ownership import is_users, users_modules

_STARTED = time.time()

overlay: dict[str, bytes] = {}
"""Contents that stand in for files, by real path, during the trial of a fix."""
running: dict[str, list[CodeType]] = {}
"""Code that was seen to run, by file, against which the file's text is checked."""
library_backwards: set[Site] = set()
"""The calls that were seen to have a library run the backward pass, as `accelerator.backward(loss)` does."""
_loaded: dict[str, "SourceFile | None"] = {}


def decode(data: bytes) -> tuple[str, str]:
    """The text, with its line ends as they are, and the encoding that gives the bytes back."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    return data.decode(encoding), encoding


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class SourceFile:
    def __init__(self, path: str, text: str) -> None:
        self.path, self.text = path, text
        self.lines = io.StringIO(text, newline="").readlines()
        self.starts = [0, *accumulate(map(len, self.lines))]
        self.newline = next(iter(re.findall(r"\r\n|\n|\r", text[:4096])), "\n")
        self._by_word: dict[tuple[str, bool], list[ast.expr | ast.stmt]] = {}
        self._by_line: dict[int | None, list[ast.expr | ast.stmt]] = {}

    @cached_property
    def tree(self) -> ast.Module:
        try:
            with ignoring_warnings():
                tree = ast.parse(self.text)
        except (SyntaxError, ValueError, RecursionError):
            tree = ast.Module([], [])
        pending: list[Any] = [tree]
        for node in pending:  # ast.walk takes three times as long
            for name in node._fields:
                value = getattr(node, name, None)
                for child in value if type(value) is list else (value,):
                    if isinstance(child, ast.AST):
                        child.parent = node  # type: ignore[attr-defined]
                        pending.append(child)
            node.source_file = self
        return tree

    def on_lines(
        self, numbers: Sequence[int], *, expressions: bool = True
    ) -> list[ast.expr | ast.stmt]:
        """The nodes that reach into any of these sorted lines, in the order of the text."""

        def reaches(node: ast.AST) -> bool:
            if not isinstance(node, ast.stmt):
                return expressions or not isinstance(node, ast.expr)
            first = (getattr(node, "decorator_list", None) or [node])[0].lineno
            return (place := bisect_left(numbers, first)) < len(numbers) and numbers[place] <= (
                node.end_lineno or 0
            )

        found: list[ast.AST] = [self.tree]
        for node in found:
            found += filter(reaches, ast.iter_child_nodes(node))
        placed = [node for node in found if isinstance(node, ast.expr | ast.stmt)]
        return sorted(placed, key=lambda node: (node.lineno, node.col_offset))

    def with_word(self, word: str, *, expressions: bool = True) -> list[ast.expr | ast.stmt]:
        """The statements that have it in their text, with their expressions."""
        if (key := (word, expressions)) not in self._by_word:
            numbers = [i for i, line in enumerate(self.lines, 1) if word in line]
            self._by_word[key] = self.on_lines(numbers, expressions=expressions)
        return self._by_word[key]

    def ending_at(self, line: int | None, column: int | None) -> list[ast.expr | ast.stmt]:
        if line not in self._by_line:
            self._by_line[line] = [
                node for node in self.on_lines([line or 0]) if node.end_lineno == line
            ]
        return [node for node in self._by_line[line] if node.end_col_offset == column]

    def line(self, number: int) -> str:
        return self.lines[number - 1].rstrip("\r\n") if 0 < number <= len(self.lines) else ""

    def characters(self, line: int, column: int) -> int:
        return len(self.line(line).encode()[:column].decode(errors="ignore"))

    def position(self, offset: int) -> tuple[int, int]:
        """The line and the column, in characters."""
        line = bisect_right(self.starts, offset)
        if line > len(self.lines) > 0 and not self.text.endswith(("\n", "\r")):
            line -= 1
        return line, offset - self.starts[line - 1]

    def offset(self, line: int, column: int) -> int:
        return self.starts[line - 1] + self.characters(line, column)

    def node_at(self, site: Site) -> ast.expr | ast.stmt | None:
        if site.column is None:
            return next(
                (node for node in self.on_lines([site.line]) if node.lineno == site.line), None
            )
        ending = self.ending_at(site.end_line, site.end_column)
        exact = [
            node for node in ending if (node.lineno, node.col_offset) == (site.line, site.column)
        ]
        # In a chain over several lines, a method call's instruction starts at the method's name.
        around = [
            node for node in ending if (node.lineno, node.col_offset) < (site.line, site.column)
        ]
        return next(reversed(exact or around), None)


def load(path: str) -> SourceFile | None:
    """None if the text is missing, or is no longer what is running."""
    if path not in _loaded:
        _loaded[path] = _read(path)
    return _loaded[path]


def read(path: str) -> SourceFile | None:
    """As it is on disk now."""
    try:
        return (
            SourceFile(path, decode(Path(path).read_bytes())[0]) if os.path.isfile(path) else None
        )
    except (OSError, SyntaxError, ValueError):
        return None


def forget() -> None:
    _loaded.clear()
    running.clear()
    library_backwards.clear()


def _read(path: str) -> SourceFile | None:
    try:
        if (real := os.path.realpath(path)) in overlay:
            return SourceFile(path, decode(overlay[real])[0])
        if not os.path.isfile(path):
            lines = linecache.getlines(path)  # notebook cells
            return SourceFile(path, "".join(lines)) if lines else None
        with open(path, "rb") as file:
            text = decode(file.read())[0]
        if os.path.getmtime(path) < _STARTED or _is_running(path, text):
            return SourceFile(path, text)
    except (OSError, SyntaxError, ValueError):
        pass
    return None


def _is_running(path: str, text: str) -> bool:
    with ignoring_warnings():
        codes = [compile(text, path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    known = {_outline(code) for code in codes}
    rewritten = "@pytest_ar"
    return all(
        _outline(code) in known or rewritten in code.co_names for code in running.get(path, ())
    )


def _outline(code: CodeType) -> tuple[object, ...]:
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, code.co_linetable


def node_at(site: Site | None) -> ast.expr | ast.stmt | None:
    source = site and load(site.file)
    return source.node_at(site) if site and source else None


def line_at(site: Site | None) -> str:
    source = site and load(site.file)
    return source.line(site.line) if site and source else ""


def mentioning(word: str, *, expressions: bool = True) -> Iterator[ast.expr | ast.stmt]:
    """The statements of the user's files that have the word in them, with their expressions."""
    paths = [
        *filter(is_users, list(running)),
        *(names.get("__file__") for names in users_modules().values()),
    ]
    for path in dict.fromkeys(paths):
        source = load(path) if isinstance(path, str) and is_users(path) else None
        if source and word in source.text:
            yield from source.with_word(word, expressions=expressions)

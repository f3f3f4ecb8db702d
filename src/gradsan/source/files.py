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
from gradsan.model.site import Site, Stack
from gradsan.source.ownership import is_users, users_modules

_STARTED = time.time()

overlay: dict[str, bytes] = {}
"""Contents that stand in for files, by real path, during the trial of a fix."""
running: dict[str, list[CodeType]] = {}
"""Code that was seen to run, by file, against which the file's text is checked."""
library_backwards: set[Site] = set()
"""The calls in which a library ran the backward pass, such as `accelerator.backward(loss)`."""
_loaded: dict[str, "SourceFile | None"] = {}


def decode(data: bytes) -> tuple[str, str]:
    """The text, with its line ends as they are, and the encoding that gives the bytes back."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
    return data.decode(encoding), encoding


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def first_line(node: ast.stmt) -> int:
    """A statement's first line, counting its decorators."""
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return decorators[0].lineno if decorators else node.lineno


class SourceFile:
    """Columns are in bytes of UTF-8, as `ast` counts them. Offsets are in characters."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.text = text
        self.lines = io.StringIO(text, newline="").readlines()
        self.starts = [0, *accumulate(map(len, self.lines))]
        first_newline = re.search(r"\r\n|\n|\r", text[:4096])
        self.newline = first_newline[0] if first_newline else "\n"
        self._by_word: dict[tuple[str, bool], list[ast.expr | ast.stmt]] = {}
        self._by_line: dict[int | None, list[ast.expr | ast.stmt]] = {}

    @cached_property
    def tree(self) -> ast.Module:
        """Each node gets a `parent` and a `source_file`. An invalid file has an empty tree."""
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
        """The statements that reach into any of these sorted lines, with their expressions."""

        def is_wanted(node: ast.AST) -> bool:
            if isinstance(node, ast.expr):
                return expressions
            if not isinstance(node, ast.stmt):
                return True
            position = bisect_left(numbers, first_line(node))
            return position < len(numbers) and numbers[position] <= (node.end_lineno or 0)

        reached: list[ast.AST] = [self.tree]
        for node in reached:
            reached += filter(is_wanted, ast.iter_child_nodes(node))
        placed = [node for node in reached if isinstance(node, ast.expr | ast.stmt)]
        return sorted(placed, key=lambda node: (node.lineno, node.col_offset))

    def with_word(self, word: str, *, expressions: bool = True) -> list[ast.expr | ast.stmt]:
        """The statements that have the word in their text, with their expressions."""
        key = (word, expressions)
        if key not in self._by_word:
            numbers = [i for i, line in enumerate(self.lines, 1) if word in line]
            self._by_word[key] = self.on_lines(numbers, expressions=expressions)
        return self._by_word[key]

    def ending_at(self, line: int | None, column: int | None) -> list[ast.expr | ast.stmt]:
        if line not in self._by_line:
            nodes = self.on_lines([line or 0])
            self._by_line[line] = [node for node in nodes if node.end_lineno == line]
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
            for node in self.on_lines([site.line]):
                if node.lineno == site.line:
                    return node
            return None
        # The innermost node that ends with the site and covers it. It may start earlier: in a
        # chain over several lines, a method call's instruction starts at the method's name.
        for node in reversed(self.ending_at(site.end_line, site.end_column)):
            if (node.lineno, node.col_offset) <= (site.line, site.column):
                return node
        return None


def load(path: str) -> SourceFile | None:
    """None if the text is missing, or is no longer what is running."""
    if path not in _loaded:
        _loaded[path] = _read_running(path)
    return _loaded[path]


def read(path: str) -> SourceFile | None:
    """The file as it is on disk now."""
    if not os.path.isfile(path):
        return None
    try:
        return SourceFile(path, decode(Path(path).read_bytes())[0])
    except (OSError, SyntaxError, ValueError):
        return None


def forget() -> None:
    _loaded.clear()
    running.clear()
    library_backwards.clear()


def _read_running(path: str) -> SourceFile | None:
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


def compile_module(source: str | ast.Module, path: str) -> list[CodeType]:
    """The code of a module, and of all the functions and classes in it."""
    with ignoring_warnings():
        codes = [compile(source, path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return codes


def _is_running(path: str, text: str) -> bool:
    """Whether the text compiles to the code that was seen to run."""
    outlines = set(map(_outline, compile_module(text, path)))
    for code in running.get(path, ()):
        is_rewritten_by_pytest = "@pytest_ar" in code.co_names
        if _outline(code) not in outlines and not is_rewritten_by_pytest:
            return False
    return True


def _outline(code: CodeType) -> tuple[object, ...]:
    return code.co_name, code.co_firstlineno, code.co_names, code.co_varnames, code.co_linetable


def node_at(site: Site | None) -> ast.expr | ast.stmt | None:
    if site and (source := load(site.file)):
        return source.node_at(site)
    return None


def innermost_node(stack: Stack) -> ast.expr | ast.stmt | None:
    return node_at(stack[0]) if stack else None


def line_at(site: Site | None) -> str:
    if site and (source := load(site.file)):
        return source.line(site.line)
    return ""


def mentioning(word: str, *, expressions: bool = True) -> Iterator[ast.expr | ast.stmt]:
    """The statements of the user's files that have the word in them, with their expressions."""
    paths: list[object] = list(running)
    paths += [namespace.get("__file__") for namespace in users_modules().values()]
    for path in dict.fromkeys(paths):
        if not isinstance(path, str) or not is_users(path):
            continue
        source = load(path)
        if source and word in source.text:
            yield from source.with_word(word, expressions=expressions)

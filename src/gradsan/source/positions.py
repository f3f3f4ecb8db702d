"""The expression that an instruction belongs to.

Python 3.10 knows only an instruction's line. There the file is compiled once more, with each
expression on a line of its own, and the instructions of the two versions are paired up.
"""

import ast
import dis
import sys
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import NamedTuple

from gradsan.compat import ignoring_warnings
from gradsan.model.site import Site
from gradsan.source import files, syntax
from gradsan.source.files import SourceFile

_COMPUTING = (
    "CALL_",
    "BINARY_",
    "INPLACE_",
    "UNARY_",
    "COMPARE_OP",
    "STORE_SUBSCR",
    "LOAD_ATTR",
    "STORE_ATTR",
    "FOR_ITER",
    "GET_ITER",
    "SETUP_WITH",
    "UNPACK_SEQUENCE",
)
"""The opcodes that can run a tensor's op, by their prefixes."""


class _Key(NamedTuple):
    function: str
    line: int
    opcode: str


def site_of(code: CodeType, offset: int) -> Site:
    if sys.version_info >= (3, 11):
        line, end_line, column, end_column = next(islice(code.co_positions(), offset // 2, None))
        line = line or code.co_firstlineno
        function = code.co_qualname.replace(".<locals>", "")
        return Site(code.co_filename, line, end_line, column, end_column, function)
    else:
        return _recompiled_site(code, offset)


def _instructions(code: CodeType) -> dict[int, _Key]:
    """The instructions that compute, by offset."""
    lines: dict[int, int | None] = {}
    for start, stop, line in code.co_lines():
        lines.update(dict.fromkeys(range(start, stop, 2), line))
    keys = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(_COMPUTING):
            line = lines.get(instruction.offset) or 0
            keys[instruction.offset] = _Key(code.co_name, line, instruction.opname)
    return keys


@lru_cache(maxsize=64)
def _cached_instructions(code: CodeType, line_table: bytes) -> dict[int, _Key]:
    """Code objects that differ only in their lines are equal, so the cache needs the table too."""
    return _instructions(code)


def _recompiled_site(code: CodeType, offset: int) -> Site:
    keys = _cached_instructions(code, code.co_linetable)
    key = keys.get(offset)
    if key and (source := files.load(code.co_filename)):
        offsets = [other for other in keys if keys[other] == key]
        sites = _expressions(source).get(key, [])
        if len(sites) == len(offsets):
            return sites[offsets.index(offset)]
    return Site(code.co_filename, _line_of(code, offset), function=code.co_name)


def _line_of(code: CodeType, offset: int) -> int:
    for start, stop, line in code.co_lines():
        if start <= offset < stop and line:
            return line
    return code.co_firstlineno


@lru_cache(maxsize=64)
def _expressions(source: SourceFile) -> dict[_Key, list[Site]]:
    """The expression of each instruction in a file. Those with the same key are in order."""
    try:
        plain_codes = files.compile_module(source.tree, "")
        numbered_codes = files.compile_module(_numbered_tree(source.text), "")
        pairs = list(zip(plain_codes, numbered_codes, strict=True))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    nodes = list(ast.walk(source.tree))
    sites: dict[_Key, list[Site]] = {}
    for plain, numbered in pairs:
        keys = _instructions(plain).values()
        numbered_keys = _instructions(numbered).values()
        if len(keys) != len(numbered_keys):
            continue
        for key, numbered_key in zip(keys, numbered_keys, strict=True):
            node = nodes[numbered_key.line]
            if numbered_key.opcode == "CALL_METHOD" and isinstance(node, ast.Attribute):
                node = syntax.parent(node) or node
            sites.setdefault(key, []).append(syntax.site_of(node))
    return sites


def _numbered_tree(text: str) -> ast.Module:
    """A tree in which each node's line is its index in `ast.walk`."""
    with ignoring_warnings():
        tree = ast.parse(text)
    for number, node in enumerate(ast.walk(tree)):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=number, end_lineno=number)
    return tree

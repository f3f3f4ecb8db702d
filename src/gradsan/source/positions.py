"""The expression that an instruction belongs to.

Python 3.10 knows only its line. There the file is compiled once more, with each expression on a line of its own.
"""

import ast
import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType

from gradsan.compat import ignoring_warnings
from gradsan.model.site import Site
from gradsan.source import files, syntax
from gradsan.source.files import SourceFile

_COMPUTING: tuple[str, ...] = (
    "CALL_",
    "BINARY_",
    "INPLACE_",
    "UNARY_",
    "COMPARE_OP",
    "STORE_SUBSCR",
)
_COMPUTING += ("LOAD_ATTR", "STORE_ATTR", "FOR_ITER", "GET_ITER", "SETUP_WITH", "UNPACK_SEQUENCE")
_Key = tuple[str, int, str]
"""A function, a line and an opcode."""


def site_of(code: CodeType, offset: int) -> Site:
    if sys.version_info >= (3, 11):
        line, end_line, column, end_column = next(islice(code.co_positions(), offset // 2, None))
        function = code.co_qualname.replace(".<locals>", "")
        return Site(
            code.co_filename, line or code.co_firstlineno, end_line, column, end_column, function
        )
    else:
        return _recompiled_site(code, offset)


def _instructions(code: CodeType) -> Iterator[tuple[int, _Key]]:
    lines = {
        offset: line for start, stop, line in code.co_lines() for offset in range(start, stop, 2)
    }
    for one in dis.get_instructions(code):
        if one.opname.startswith(_COMPUTING):
            yield one.offset, (code.co_name, lines.get(one.offset) or 0, one.opname)


def _recompiled_site(code: CodeType, offset: int) -> Site:
    line = next(
        (line for start, stop, line in code.co_lines() if start <= offset < stop and line),
        code.co_firstlineno,
    )
    keys = _keys_of(code, code.co_linetable)
    if (key := keys.get(offset)) and (source := files.load(code.co_filename)):
        alike, known = (
            [other for other in keys if keys[other] == key],
            _expressions(source).get(key, []),
        )
        if len(known) == len(alike):
            return known[alike.index(offset)]
    return Site(code.co_filename, line, function=code.co_name)


@lru_cache(maxsize=64)
def _keys_of(code: CodeType, lines: bytes) -> dict[int, _Key]:
    """Code objects that differ only in their `lines` are equal."""
    return dict(_instructions(code))


@lru_cache(maxsize=64)
def _expressions(source: SourceFile) -> dict[_Key, list[Site]]:
    found: dict[_Key, list[Site]] = {}
    try:
        with ignoring_warnings():
            spread, originals = ast.parse(source.text), list(ast.walk(source.tree))
            for number, node in enumerate(ast.walk(spread)):
                vars(node).update(
                    {"lineno": number, "end_lineno": number} if hasattr(node, "lineno") else {}
                )
            pairs = list(zip(_codes(source.tree), _codes(spread), strict=True))
    except (SyntaxError, ValueError, RecursionError):
        return found
    for plain, numbered in pairs:
        keys, numbers = ([key for _, key in _instructions(code)] for code in (plain, numbered))
        for key, (_, number, opcode) in (
            zip(keys, numbers, strict=True) if len(keys) == len(numbers) else ()
        ):
            node = originals[number]
            is_method = opcode == "CALL_METHOD" and isinstance(node, ast.Attribute)
            found.setdefault(key, []).append(
                syntax.site_of((is_method and syntax.parent(node)) or node)
            )
    return found


def _codes(tree: ast.Module) -> list[CodeType]:
    codes = [compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return codes

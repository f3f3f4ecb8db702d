"""The basic intents. One that cannot be had is None, and a way of fixing that needs it is not proposed."""

import ast
import dataclasses
from collections.abc import Iterable

from gradsan.compat import ignoring_warnings
from gradsan.fix.edits import tidying
from gradsan.model.finding import Patch
from gradsan.model.intent import Intent, Proposal, Quote, fill, new_call
from gradsan.source import files, syntax
from gradsan.source.ownership import is_users

Edits = list[Intent | None]
INDENT = "    "


def quote(node: ast.AST, changes: Iterable[Intent | None] = ()) -> str:
    """Stands for the node in an intent's code. It gets brackets where its new place needs them."""
    first, last = syntax.start(node), syntax.end(node)
    inside = [
        (one.span, one.action, one.code) for one in changes if one and first <= one.span[:2] < last
    ]
    return Quote(syntax.extent(node), isinstance(node, ast.stmt), tuple(inside)).token


def _intent(action: str, node: ast.AST, code: str = "") -> Intent:
    return Intent(action, syntax.file_of(node).path, syntax.extent(node), code)


def replace(node: ast.AST, *lines: str) -> Intent:
    return _intent("rewrite" if isinstance(node, ast.stmt) else "replace", node, "\n".join(lines))


def insert_before(node: ast.stmt, *lines: str) -> Intent | None:
    return None if syntax.is_elif(node) else _intent("before", node, "\n".join(lines))


def insert_after(node: ast.stmt, *lines: str) -> Intent | None:
    return None if syntax.is_elif(node) else _intent("after", node, "\n".join(lines))


def delete(node: ast.stmt) -> Intent | None:
    """Its comments stay, unless the statement is quoted somewhere else."""
    return None if syntax.is_elif(node) else _intent("remove", node)


def unwrap(node: ast.With | ast.If) -> Intent | None:
    """Its body takes its place."""
    return None if syntax.is_elif(node) else _intent("unwrap", node)


def wrap(header: str, body: list[ast.stmt]) -> Edits:
    return [
        replace(body[0], header, *(INDENT + quote(item) for item in body)),
        *map(delete, body[1:]),
    ]


def move_after(node: ast.stmt, anchor: ast.stmt) -> Edits:
    return [delete(node), insert_after(anchor, quote(node))]


def undecorate(decorator: ast.expr) -> Intent:
    return _intent("undecorate", decorator)


def set_keyword(call: ast.AST | None, name: str, value: str) -> Intent | None:
    return _intent("set-keyword", call, f"{name}={value}") if isinstance(call, ast.Call) else None


def drop_keyword(call: ast.AST | None, name: str) -> Intent | None:
    return _intent("drop-keyword", call, name) if call and syntax.keyword(call, name) else None


def call_method(node: ast.expr, method: str) -> Intent:
    return replace(node, f"{quote(node)}.{new_call(method)}()")


def rerun(edits: Edits) -> Edits:
    """Declares that the edits are meant to run the user's code again. Code with a visible effect is still refused."""
    return [intent and dataclasses.replace(intent, reruns=True) for intent in edits]


def patches(*ways: Iterable[Intent | None]) -> list[Patch]:
    made = [found for found in map(_proposal, ways) if found]
    return [found for i, found in enumerate(made) if found not in made[:i]]


def _proposal(way: Iterable[Intent | None]) -> Proposal | None:
    given = list(dict.fromkeys(way))
    intents = [
        intent for intent in given if intent and is_users(intent.file) and _parses(intent.code)
    ]
    sources = [
        source
        for path in dict.fromkeys(intent.file for intent in intents)
        if (source := files.load(path))
    ]
    if not sources or len(intents) < len(given):
        return None
    tidy = []
    for source in sources:
        tidy += tidying.tidied([intent for intent in intents if intent.file == source.path], source)
    return Proposal([], {source.path: files.digest(source.text) for source in sources}, [], tidy)


def _parses(code: str) -> bool:
    try:
        with ignoring_warnings():
            ast.parse(fill(code, lambda _: "x"))
    except SyntaxError:
        return False
    return True

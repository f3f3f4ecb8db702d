"""The basic intents. An impossible one is None, and a fix that needs it is not proposed."""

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
    inside = []
    for change in changes:
        if change and syntax.start(node) <= change.span[:2] < syntax.end(node):
            inside.append((change.span, change.action, change.code))
    return Quote(syntax.extent(node), isinstance(node, ast.stmt), tuple(inside)).token


def _intent(action: str, node: ast.AST, code: str = "") -> Intent:
    return Intent(action, syntax.file_of(node).path, syntax.extent(node), code)


def _statement_intent(action: str, node: ast.stmt, *lines: str) -> Intent | None:
    if syntax.is_elif(node):  # `ast` calls it a statement, but it cannot stand on its own
        return None
    return _intent(action, node, "\n".join(lines))


def replace(node: ast.AST, *lines: str) -> Intent:
    action = "rewrite" if isinstance(node, ast.stmt) else "replace"
    return _intent(action, node, "\n".join(lines))


def insert_before(node: ast.stmt, *lines: str) -> Intent | None:
    return _statement_intent("before", node, *lines)


def insert_after(node: ast.stmt, *lines: str) -> Intent | None:
    return _statement_intent("after", node, *lines)


def delete(node: ast.stmt) -> Intent | None:
    """The statement's comments stay, unless it is quoted somewhere else."""
    return _statement_intent("remove", node)


def unwrap(node: ast.With | ast.If) -> Intent | None:
    """Replaces a block with its body."""
    return _statement_intent("unwrap", node)


def wrap(header: str, body: list[ast.stmt]) -> Edits:
    indented = [INDENT + quote(item) for item in body]
    return [replace(body[0], header, *indented), *map(delete, body[1:])]


def move_after(node: ast.stmt, anchor: ast.stmt) -> Edits:
    return [delete(node), insert_after(anchor, quote(node))]


def move_all_after(nodes: list[ast.stmt], anchor: ast.stmt) -> Edits:
    edits: Edits = []
    for node in nodes:
        edits += move_after(node, anchor)
    return edits


def undecorate(decorator: ast.expr) -> Intent:
    return _intent("undecorate", decorator)


def set_keyword(call: ast.AST | None, name: str, value: str) -> Intent | None:
    if not isinstance(call, ast.Call):
        return None
    return _intent("set-keyword", call, f"{name}={value}")


def drop_keyword(call: ast.AST | None, name: str) -> Intent | None:
    if call is None or not syntax.keyword(call, name):
        return None
    return _intent("drop-keyword", call, name)


def call_method(node: ast.expr, method: str) -> Intent:
    return replace(node, f"{quote(node)}.{new_call(method)}()")


def rerun(edits: Edits) -> Edits:
    """Declares that the edits are meant to run the user's code again.

    Code with a visible effect is still refused.
    """
    return [intent and dataclasses.replace(intent, reruns=True) for intent in edits]


def patches(*ways: Iterable[Intent | None]) -> list[Patch]:
    """One proposal for each distinct list of edits that can be carried out in full."""
    proposals: list[Patch] = []
    for edits in ways:
        proposal = _proposal(edits)
        if proposal and proposal not in proposals:
            proposals.append(proposal)
    return proposals


def _proposal(edits: Iterable[Intent | None]) -> Proposal | None:
    by_file: dict[str, list[Intent]] = {}
    for intent in dict.fromkeys(edits):
        if intent is None or not is_users(intent.file) or not _parses(intent.code):
            return None
        by_file.setdefault(intent.file, []).append(intent)
    digests = {}
    tidy = []
    for path, intents in by_file.items():
        if source := files.load(path):
            digests[path] = files.digest(source.text)
            tidy += tidying.tidied(intents, source)
    if not digests:
        return None
    return Proposal([], digests, [], tidy)


def _parses(code: str) -> bool:
    try:
        with ignoring_warnings():
            ast.parse(fill(code, lambda _: "x"))
    except SyntaxError:
        return False
    return True

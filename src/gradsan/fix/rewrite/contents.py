"""What an intent would put into the file: code of its own, and copies of the user's."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsan.model.intent import ON_STATEMENTS, Intent, Quote, Span, fill
from gradsan.source import syntax
from gradsan.source.files import SourceFile

PLACEHOLDER = "_gradsan_"
"""The prefix of the names that stand in for an intent's tokens while its code is parsed."""
NEW_CALL = PLACEHOLDER + "call_"


class UnwritableError(Exception):
    """The intents cannot be carried out."""


class Copy(NamedTuple):
    node: ast.AST
    quoted: ast.AST
    """The quoted expression or statement that it is part of."""
    loops: int
    """How many loops of the intent's own code repeat it."""


@dataclass
class Contents:
    intent: Intent
    target: ast.expr | ast.stmt
    new_nodes: list[ast.AST] = field(default_factory=list)
    """The nodes of the intent's own code."""
    copies: list[Copy] = field(default_factory=list)

    @property
    def removes_target(self) -> bool:
        return self.intent.action in ("replace", "rewrite", "remove")


def find(source: SourceFile, span: Span, *, is_statement: bool) -> ast.expr | ast.stmt:
    for node in source.ending_at(*span[2:]):
        if any(isinstance(above, ast.JoinedStr) for above in syntax.ancestors(node)):
            continue  # before Python 3.12, the positions inside an f-string are not reliable
        if syntax.extent(node) == span and isinstance(node, ast.stmt) == is_statement:
            return node
    raise UnwritableError


def of(source: SourceFile, intent: Intent) -> Contents:
    target = find(source, intent.span, is_statement=intent.action in ON_STATEMENTS)
    contents = Contents(intent, target)
    _add_code(contents, intent.action, intent.code, 0)
    return contents


def _add_code(contents: Contents, action: str, code: str, loops: int) -> None:
    if action == "drop-keyword":
        return
    quotes: dict[str, Quote] = {}

    def spell(part: Quote | str) -> str:
        if isinstance(part, str):
            return f"{PLACEHOLDER}module.{part}"
        name = f"{PLACEHOLDER}{len(quotes)}"
        quotes[name] = part
        return name

    try:
        tree = ast.parse(fill(code, spell, call_prefix=NEW_CALL))
    except SyntaxError as error:
        raise UnwritableError from error
    for node, depth in _with_loops(tree, loops):
        contents.new_nodes.append(node)
        if isinstance(node, ast.Name) and node.id in quotes:
            _add_quote(contents, quotes[node.id], depth)


def _with_loops(node: ast.AST, loops: int) -> Iterator[tuple[ast.AST, int]]:
    """Each node with the number of loops that repeat it. A loop's iterable is evaluated once."""
    yield node, loops
    if isinstance(node, syntax.Comprehension):
        first, *others = node.generators
        yield from _with_loops(first.iter, loops)
        items = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        for child in (first.target, *first.ifs, *others, *items):
            yield from _with_loops(child, loops + len(node.generators))
        return
    repeats = isinstance(node, syntax.Loop | ast.Lambda | syntax.Function)
    for child in ast.iter_child_nodes(node):
        is_repeated = repeats and child is not getattr(node, "iter", None)
        yield from _with_loops(child, loops + int(is_repeated))


def _add_quote(contents: Contents, quote: Quote, loops: int) -> None:
    source = syntax.file_of(contents.target)
    quoted = find(source, quote.span, is_statement=quote.is_statement)
    replaced: set[ast.AST] = set()
    for span, action, code in quote.changes:
        changed = find(source, span, is_statement=False)
        if action == "replace":
            replaced.add(changed)
            if isinstance(getattr(changed, "ctx", None), ast.Store) and code.isidentifier():
                contents.new_nodes.append(ast.Name(code, ast.Store()))  # a variable is renamed
        loops_in_quote = len(syntax.loops(changed)) - len(syntax.loops(quoted))
        _add_code(contents, action, code, loops + loops_in_quote)
    pending: list[ast.AST] = [quoted]
    for node in pending:
        if node not in replaced:
            contents.copies.append(Copy(node, quoted, loops))
            pending.extend(ast.iter_child_nodes(node))

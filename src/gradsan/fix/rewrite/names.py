"""No edit may read a name that does not exist at its place, such as another function's local."""

import ast
import builtins
from collections.abc import Sequence

from gradsan.fix.rewrite.contents import PLACEHOLDER, Contents
from gradsan.source import syntax


def reads_an_unbound_name(edit: Sequence[Contents]) -> bool:
    bound_by_edit: set[str | None] = set()
    for part in edit:
        bound_by_edit.update(map(_bound_by, part.new_nodes))
        bound_by_edit.update(_bound_by(copy.node) for copy in part.copies)
    for part in edit:
        moved = [copy.node for copy in part.copies if not syntax.contains(part.target, copy.quoted)]
        for node in (*part.new_nodes, *moved):
            if not isinstance(node, ast.Name) or node.id.startswith(PLACEHOLDER):
                continue
            if node.id not in bound_by_edit and not _exists(node.id, part):
                return True
    return False


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(ctx=ast.Store()):
            return node.id
        case ast.arg():
            return node.arg
        case ast.FunctionDef() | ast.ClassDef():
            return node.name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
    return None


def _exists(name: str, part: Contents) -> bool:
    """Whether a name is bound where the new code goes.

    A name that the program only reads counts too: another cell, or `import *`, may have bound it.
    """
    place = part.target
    region = syntax.scope(place)
    limit = syntax.start(place) if part.intent.action == "before" else syntax.end(place)
    loops = syntax.loops(place)
    mentions = _mentions(name, region)
    for node in mentions:
        if syntax.start(node) < limit or syntax.member_of(loops, node):
            return True
    if any(map(_bound_by, mentions)) and not syntax.declarations(name, region):
        return False  # it is set only further down
    if mentions or hasattr(builtins, name):
        return True
    for above in syntax.ancestors(region):
        if isinstance(above, syntax.Function | ast.Module) and _mentions(name, above):
            return True
    return False


def _mentions(name: str, region: ast.AST) -> list[ast.AST]:
    mentions = []
    for node in syntax.own_nodes(region):
        is_variable = isinstance(node, ast.Name) and node.id == name
        if is_variable or _bound_by(node) == name:
            mentions.append(node)
    return mentions

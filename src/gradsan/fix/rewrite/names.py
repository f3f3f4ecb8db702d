"""No edit may read a name that does not exist at its place, as one from another function does not."""

import ast
import builtins
from collections.abc import Sequence

from gradsan.fix.rewrite.contents import OURS, Contents
from gradsan.source import syntax


def reads_an_unbound_name(edit: Sequence[Contents]) -> bool:
    added = [node for part in edit for node in (*part.own, *(copy.node for copy in part.copies))]
    own_names = {_bound_by(node) for node in added}
    for part in edit:
        moved = [copy.node for copy in part.copies if not syntax.contains(part.target, copy.quoted)]
        for node in (*part.own, *moved):
            if not isinstance(node, ast.Name) or node.id.startswith(OURS) or node.id in own_names:
                continue
            if not _exists(node.id, part):
                return True
    return False


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case (
            ast.Name(id=name, ctx=ast.Store())
            | ast.arg(arg=name)
            | ast.FunctionDef(name=name)
            | ast.ClassDef(name)
        ):
            return name
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
    return None


def _exists(name: str, part: Contents) -> bool:
    """A name that the program reads counts as well: a notebook's other cells, or `import *`, may have bound it."""
    place = part.target
    region = syntax.scope(place)
    limit = syntax.start(place) if part.intent.action == "before" else syntax.end(place)
    loops = syntax.loops(place)
    mentions = _mentions(name, region)
    for node in mentions:
        if syntax.start(node) < limit or any(syntax.contains(loop, node) for loop in loops):
            return True
    if any(map(_bound_by, mentions)) and not _is_declared(name, region):
        return False  # it is set only further down
    if mentions or hasattr(builtins, name):
        return True
    outer = [
        above
        for above in syntax.ancestors(region)
        if isinstance(above, syntax.Function | ast.Module)
    ]
    return any(_mentions(name, above) for above in outer)


def _mentions(name: str, region: ast.AST) -> list[ast.AST]:
    found = []
    for node in syntax.own_nodes(region):
        if _bound_by(node) == name or (isinstance(node, ast.Name) and node.id == name):
            found.append(node)
    return found


def _is_declared(name: str, region: ast.AST) -> bool:
    declarations = [
        node for node in syntax.own_nodes(region) if isinstance(node, ast.Global | ast.Nonlocal)
    ]
    return any(name in declaration.names for declaration in declarations)

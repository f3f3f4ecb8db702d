"""What a file calls the modules that new code needs."""

import ast

from gradsan.source import syntax


def spelling(module: str, place: ast.AST) -> str | None:
    """How code at a place names a module. None if no import that has run by then leads to it."""
    bound = _imports(place)
    if module in bound:
        return bound[module]
    package, _, rest = module.partition(".")
    if package in bound:
        return f"{bound[package]}.{rest}"
    return None


def _imports(place: ast.AST) -> dict[str, str]:
    """`{"torch.nn": "nn"}` after `from torch import nn`."""
    bound: dict[str, str] = {}
    for node in _visible(place):
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                module = f"{'.' * node.level}{node.module}.{alias.name}"
                bound.setdefault(module, alias.asname or alias.name)
            elif alias.asname:
                bound.setdefault(alias.name, alias.asname)
            else:
                package = alias.name.partition(".")[0]
                bound.setdefault(package, package)
    return bound


def _visible(place: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    """The earlier imports in the blocks around a place, nearest block first."""
    imports = []
    for node in (place, *syntax.ancestors(place)):
        if not isinstance(node, ast.stmt) or isinstance(syntax.parent(node), ast.ClassDef):
            continue
        for other in syntax.block(node):
            if other is node:
                break
            if isinstance(other, ast.Import | ast.ImportFrom):
                imports.append(other)
    return imports


def place_for_import(place: ast.AST) -> tuple[str, ast.stmt]:
    """The action and the anchor that add an import for code at a place.

    It goes after the last import above, since a program may set its environment before it loads
    torch.
    """
    tree = syntax.file_of(place).tree
    imports = [node for node in _visible(place) if node in tree.body]
    if imports:
        return "after", imports[-1]
    if ast.get_docstring(tree) is not None:
        return "after", tree.body[0]
    return "before", tree.body[0]

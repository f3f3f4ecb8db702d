"""What a file calls the modules that new code needs."""

import ast

from gradsan.source import syntax


def spelling(module: str, place: ast.AST) -> str | None:
    """None if no import that has run by then leads to the module."""
    bound = _imports(place)
    package, _, rest = module.partition(".")
    return bound.get(module) or (f"{bound[package]}.{rest}" if package in bound else None)


def _imports(place: ast.AST) -> dict[str, str]:
    bound: dict[str, str] = {}
    for node in _visible(place):
        for alias in node.names:
            if isinstance(node, ast.ImportFrom):
                bound.setdefault(
                    f"{'.' * node.level}{node.module}.{alias.name}", alias.asname or alias.name
                )
            else:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                bound.setdefault(name, alias.asname or name)
    return bound


def _visible(place: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    """Those in the blocks around a place and before it, nearest block first. Not those in another branch."""
    around = [node for node in (place, *syntax.ancestors(place)) if isinstance(node, ast.stmt)]
    blocks = [node for node in around if not isinstance(syntax.parent(node), ast.ClassDef)]
    earlier = (
        other
        for node in blocks
        for other in syntax.block(node)
        if syntax.start(other) < syntax.start(node)
    )
    return [node for node in earlier if isinstance(node, ast.Import | ast.ImportFrom)]


def place_for_import(place: ast.AST) -> tuple[str, ast.stmt]:
    """After the last import above, since a program may have to set its environment before torch is loaded."""
    body = syntax.file_of(place).tree.body
    if imports := [node for node in _visible(place) if node in body]:
        return "after", imports[-1]
    has_docstring = ast.get_docstring(syntax.file_of(place).tree) is not None
    return ("after" if has_docstring else "before"), body[0]

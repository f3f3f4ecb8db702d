"""Python's rules of scope, so that an edit changes the variable that it means to."""

import ast
from collections.abc import Iterator
from typing import Literal

from gradsan.source import syntax


def definitions(name: ast.Name) -> list[ast.AST]:
    """The statements, generators or the parameter that may have set a name where it is read, latest first."""
    for above in syntax.enclosing(name):
        for generator in above.generators if isinstance(above, syntax.Comprehension) else ():
            if syntax.stores_into(generator, name.id) and not syntax.contains(generator.iter, name):
                return [generator]
    region, here = syntax.scope(name), syntax.statement(name)
    stores = sorted(_stores_in(region, name.id), key=syntax.start, reverse=True)
    found: list[ast.AST] = []
    for store in stores:
        inside_loop = (
            isinstance(store, ast.For) and store is not here and syntax.contains(store, name)
        )
        if inside_loop or syntax.end(store) <= syntax.start(here):
            found.append(store)
            replaces = isinstance(store, ast.Assign) and isinstance(
                syntax.stores_into(store, name.id), ast.Name
            )
            if inside_loop or (replaces and syntax.member_of(syntax.block(store), name)):
                return found
    if isinstance(region, syntax.Function):
        found += [
            node
            for node in ast.walk(region.args)
            if isinstance(node, ast.arg) and node.arg == name.id
        ]
    while not found and not stores and not isinstance(region, ast.Module):
        region = syntax.scope(region)
        stores = _stores_in(region, name.id)
    return found or [*stores]


def _stores_in(region: ast.AST, name: str) -> list[ast.stmt]:
    cached: dict[str, list[ast.stmt]] | None = vars(region).get("stores")
    if cached is None:
        cached = vars(region)["stores"] = {}
        for node in syntax.own_nodes(region):
            for target in (
                syntax.flatten(syntax.targets(node)) if isinstance(node, ast.stmt) else ()
            ):
                if isinstance(node, ast.stmt) and syntax.root_name(target) == syntax.identifier(
                    target
                ):
                    cached.setdefault(syntax.identifier(target), []).append(node)
    return cached.get(name, [])


def home(name: str, place: ast.AST) -> ast.AST | Literal["global", "parameter"]:
    """The function whose own variable a name is at a place. All globals are alike: cells and imports share them."""
    region = syntax.scope(place)
    while not isinstance(region, ast.Module):
        if isinstance(region, syntax.Function):
            own = list(syntax.own_nodes(region))
            declared = [
                type(node)
                for node in own
                if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names
            ]
            if ast.Global in declared:
                break
            if any(
                isinstance(node, ast.arg) and node.arg == name for node in ast.walk(region.args)
            ):
                return "parameter"
            if not declared and any(
                isinstance(n, ast.Name) and n.id == name and type(n.ctx) is ast.Store for n in own
            ):
                return region
        region = syntax.scope(region)
    return "global"


def values_of(name: ast.Name) -> Iterator[ast.expr | ast.arg]:
    for definition in definitions(name):
        if isinstance(definition, ast.arg):
            yield definition
        elif value := syntax.stored_value(definition):
            yield value


def returns_something(function: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Return | ast.Yield) and node.value
        for node in syntax.own_nodes(function)
    )

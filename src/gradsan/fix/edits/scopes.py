"""Python's rules of scope, so that an edit changes the variable that it means to."""

import ast
from collections.abc import Iterator
from typing import Literal

from gradsan.source import syntax


def definitions(name: ast.Name) -> list[ast.AST]:
    """The statements, generators or parameter that may have set a name here, latest first."""
    if generator := _binding_generator(name):
        return [generator]
    region = syntax.scope(name)
    here = syntax.statement(name)
    stores = sorted(_stores_in(region, name.id), key=syntax.start, reverse=True)
    reaching: list[ast.AST] = []
    for store in stores:
        if isinstance(store, ast.For) and store is not here and syntax.contains(store, name):
            return [*reaching, store]
        if syntax.end(store) <= syntax.start(here):
            reaching.append(store)
            if _always_rebinds(store, name):
                return reaching
    if isinstance(region, syntax.Function):
        for parameter in syntax.find_all(region.args, ast.arg):
            if parameter.arg == name.id:
                reaching.append(parameter)
    if reaching:
        return reaching
    while not stores and not isinstance(region, ast.Module):
        region = syntax.scope(region)
        stores = _stores_in(region, name.id)
    return list(stores)


def _binding_generator(name: ast.Name) -> ast.comprehension | None:
    for above in syntax.enclosing(name):
        if not isinstance(above, syntax.Comprehension):
            continue
        for generator in above.generators:
            if syntax.stores_into(generator, name.id) and not syntax.contains(generator.iter, name):
                return generator
    return None


def _always_rebinds(store: ast.stmt, read: ast.Name) -> bool:
    """Whether a store replaces the variable on every path to the read."""
    if not isinstance(store, ast.Assign) or not isinstance(
        syntax.stores_into(store, read.id), ast.Name
    ):
        return False
    return syntax.member_of(syntax.block(store), read) is not None


def _stores_in(region: ast.AST, name: str) -> list[ast.stmt]:
    """The stores into a plain variable of a scope. All are indexed once, on the scope's node."""
    index: dict[str, list[ast.stmt]] | None = vars(region).get("stores")
    if index is None:
        index = vars(region)["stores"] = {}
        for node in syntax.own_nodes(region):
            if not isinstance(node, ast.stmt):
                continue
            for target in syntax.flatten(syntax.targets(node)):
                if syntax.root_name(target) == syntax.identifier(target):
                    index.setdefault(syntax.identifier(target), []).append(node)
    return index.get(name, [])


def home(name: str, place: ast.AST) -> ast.AST | Literal["global", "parameter"]:
    """The function whose own variable a name is at a place.

    All globals count as one scope, since notebook cells and imports share them.
    """
    region = syntax.scope(place)
    while isinstance(region, syntax.Function):
        declarations = syntax.declarations(name, region)
        if ast.Global in map(type, declarations):
            break
        if name in syntax.parameter_names(region.args):
            return "parameter"
        if not declarations and _assigns(region, name):
            return region
        region = syntax.scope(region)
    return "global"


def _assigns(function: ast.AST, name: str) -> bool:
    for node in syntax.own_nodes(function):
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
            return True
    return False


def values_of(name: ast.Name) -> Iterator[ast.expr | ast.arg]:
    for definition in definitions(name):
        if isinstance(definition, ast.arg):
            yield definition
        elif value := syntax.stored_value(definition):
            yield value


def returns_something(function: ast.AST) -> bool:
    for node in syntax.own_nodes(function):
        if isinstance(node, ast.Return | ast.Yield) and node.value:
            return True
    return False

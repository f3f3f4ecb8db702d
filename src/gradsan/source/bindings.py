"""What a name, attribute or call stands for, as far as the source tells."""

import ast
from collections.abc import Iterator
from typing import Literal

from gradsan.source import files, naming, syntax

Selection = tuple[int | str | None, ...]
"""Which item of a value is meant, outermost first; None is any item."""
Binding = tuple[ast.expr, Selection]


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
        inside_loop = isinstance(store, ast.For) and store is not here and syntax.contains(store, name)
        if inside_loop or syntax.end(store) <= syntax.start(here):
            found.append(store)
            replaces = isinstance(store, ast.Assign) and isinstance(syntax.stores_into(store, name.id), ast.Name)
            if inside_loop or (replaces and syntax.member_of(syntax.block(store), name)):
                return found
    if isinstance(region, syntax.Function):
        found += [node for node in ast.walk(region.args) if isinstance(node, ast.arg) and node.arg == name.id]
    while not found and not stores and not isinstance(region, ast.Module):
        region = syntax.scope(region)
        stores = _stores_in(region, name.id)
    return found or [*stores]


def _stores_in(region: ast.AST, name: str) -> list[ast.stmt]:
    cached: dict[str, list[ast.stmt]] | None = vars(region).get("stores")
    if cached is None:
        cached = vars(region)["stores"] = {}
        for node in syntax.own_nodes(region):
            for target in syntax.flatten(syntax.targets(node)) if isinstance(node, ast.stmt) else ():
                if isinstance(node, ast.stmt) and syntax.root_name(target) == syntax.identifier(target):
                    cached.setdefault(syntax.identifier(target), []).append(node)
    return cached.get(name, [])


def home(name: str, place: ast.AST) -> ast.AST | Literal["global", "parameter"]:
    """The function whose own variable a name is at a place. All globals are alike: cells and imports share them."""
    region = syntax.scope(place)
    while not isinstance(region, ast.Module):
        if isinstance(region, syntax.Function):
            own = list(syntax.own_nodes(region))
            declared = [
                type(node) for node in own if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names
            ]
            if ast.Global in declared:
                break
            if any(isinstance(node, ast.arg) and node.arg == name for node in ast.walk(region.args)):
                return "parameter"
            if not declared and any(isinstance(n, ast.Name) and n.id == name and type(n.ctx) is ast.Store for n in own):
                return region
        region = syntax.scope(region)
    return "global"


def values_of(name: ast.Name) -> Iterator[tuple[ast.expr | ast.arg, Selection]]:
    for definition in definitions(name):
        if isinstance(definition, ast.arg):
            yield definition, ()
        else:
            yield from _bound(definition, name.id)


def attribute_values(attribute: ast.Attribute) -> list[Binding]:
    stores = [store for store in naming.stores(attribute.attr) if _sets_attribute(store, attribute.attr)]
    return [binding for store in stores for binding in _bound(store, attribute.attr)]


def item_values(key: str) -> list[Binding]:
    """What is stored under a string key, in any dictionary."""
    return [
        (node.value, ())
        for node in files.mentioning(key)
        if isinstance(node, ast.Assign | ast.AugAssign)
        for target in syntax.targets(node)
        if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Constant) and target.slice.value == key
    ]


def _sets_attribute(store: ast.stmt, name: str) -> bool:
    target = syntax.stores_into(store, name)
    return target is not None and syntax.root_name(target) != name


def _bound(store: ast.AST, name: str) -> Iterator[Binding]:
    value, target = syntax.stored_value(store), syntax.stores_into(store, name)
    if value is None or target is None:
        return
    chosen: Selection = ()
    while isinstance(above := syntax.parent(target), ast.Tuple | ast.List):
        chosen, target = (above.elts.index(target), *chosen), above
    if isinstance(store, ast.For | ast.comprehension):
        chosen = (None, *chosen)
    yield value, chosen


def selected(container: ast.Tuple | ast.List | ast.Dict, selection: Selection) -> list[ast.expr]:
    key = selection[0] if selection else None
    if isinstance(container, ast.Dict):
        pairs = zip(container.keys, container.values, strict=True)
        return [value for k, value in pairs if isinstance(k, ast.Constant) and k.value == key] or container.values
    items = container.elts
    exact = isinstance(key, int) and key < len(items) and not any(isinstance(item, ast.Starred) for item in items)
    return [items[key]] if exact and isinstance(key, int) else items


def is_module(node: ast.expr) -> bool:
    """Whether the expression starts with an imported name, as `torch.nn` does."""
    tree = syntax.file_of(node).tree
    if "imported" not in vars(tree):
        aliases = [alias for alias in ast.walk(tree) if isinstance(alias, ast.alias)]
        vars(tree)["imported"] = {alias.asname or alias.name.partition(".")[0] for alias in aliases}
    imported = {"torch", "F", "nn", "np"} | vars(tree)["imported"]  # a cell's imports are in another cell
    return syntax.root_name(node) in imported and not any(isinstance(part, ast.Call) for part in ast.walk(node))


def functions_called(call: ast.Call) -> list[ast.AST]:
    """The user's definition behind `helper()`, `self.method()` or `model()`, if there is exactly one."""
    if "functions" not in vars(call):
        found = _definitions_of(call.func)
        vars(call)["functions"] = found if len(found) == 1 else []
    return list(vars(call)["functions"])


def _definitions_of(callee: ast.expr) -> list[ast.AST]:
    name = syntax.identifier(callee)
    if not isinstance(callee, ast.Name | ast.Attribute) or syntax.root_name(callee) in ("torch", "F", "nn", "np"):
        return []
    is_method = isinstance(callee, ast.Attribute) and not is_module(callee.value)
    named = [
        node for node in files.mentioning(f"def {name}") if isinstance(node, syntax.Function) and node.name == name
    ]
    named = [node for node in named if isinstance(syntax.parent(node), ast.ClassDef) == is_method]
    if named:
        return [*([node for node in named if syntax.file_of(node) is syntax.file_of(callee)] or named)]
    values = attribute_values(callee) if isinstance(callee, ast.Attribute) else list(values_of(callee))
    classes = {syntax.identifier(part.func) for v, _ in values for part in _chain(v) if isinstance(part, ast.Call)}
    if name == "self":
        classes = {above.name for above in syntax.ancestors(callee) if isinstance(above, ast.ClassDef)}
    return [
        method
        for node in files.mentioning("class ")
        if isinstance(node, ast.ClassDef) and node.name in classes
        for method in node.body
        if isinstance(method, syntax.Function) and method.name in ("forward", "__call__")
    ]


def _chain(node: ast.AST) -> Iterator[ast.AST]:
    """`Net().to(device)`, then `Net()`."""
    while isinstance(node, ast.Call | ast.Attribute):
        yield node
        node = node.func if isinstance(node, ast.Call) else node.value


def returned(function: ast.AST) -> list[ast.expr]:
    return [
        node.value for node in syntax.own_nodes(function) if isinstance(node, ast.Return | ast.Yield) and node.value
    ]


def argument_for(parameter: ast.arg, call: ast.Call) -> ast.expr | None:
    function = syntax.scope(parameter)
    if named := syntax.keyword(call, parameter.arg):
        return named.value
    if not isinstance(function, syntax.Function):
        return None
    positional = [*function.args.posonlyargs, *function.args.args]
    if positional and positional[0].arg in ("self", "cls", "ctx"):
        del positional[0]
    for declared, given in zip(positional, call.args, strict=False):
        if declared is parameter or isinstance(given, ast.Starred):
            return given
    return None

"""Following a collection through calls and assignments, to the statements that fill it under another name."""

import ast
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gradsan.model.site import Stack
from gradsan.source import bindings, files, naming, syntax

_MOST_HANDOVERS = 4
_WITHOUT_GRAPH = ("item", "detach", "tolist", "numpy", "len")


class Way(NamedTuple):
    """How an expression leads into the collection."""

    keys: tuple[object, ...] = ()
    """The subscripts taken; None for one that is not written out."""
    shared: bool = False
    """At other times the expression stands for something else."""


def reads_of(name: str) -> list[ast.Name | ast.Attribute]:
    named = [node for node in files.mentioning(name) if isinstance(node, ast.Name | ast.Attribute)]
    return [node for node in named if syntax.identifier(node) == name and isinstance(node.ctx, ast.Load)]


def fills(reads: Iterable[ast.expr], keys: Collection[str]) -> dict[ast.stmt, Way]:
    """`keys` are the reprs of the string keys under which the collection holds what is looked for."""
    found: dict[ast.stmt, Way] = {}
    pending = [(read, Way()) for read in reads]
    for _ in range(_MOST_HANDOVERS + 1):
        following: list[tuple[ast.expr, Way]] = []
        for read, way in pending:
            item, taken = _item_of(read)
            if any(isinstance(key, str) and repr(key) not in keys for key in taken):
                continue
            if _is_filled(item):
                found.setdefault(syntax.statement(item), Way(way.keys + taken, way.shared))
            for uses, shared in _handovers(item):
                following += [(use, Way(way.keys + taken, way.shared or shared)) for use in uses]
        pending = list(dict.fromkeys(following))
    return found


def may_be_handed_on(name: str, store: ast.stmt, made: Stack) -> bool:
    """Whether what a statement puts into its own variable can end in another variable of the same name."""
    home = bindings.home(name, store)

    def is_own(node: ast.AST | None) -> bool:
        return node is not None and syntax.root_name(node) == name and bindings.home(name, node) == home

    for other in naming.stores(name):
        if (stored := syntax.stored_value(other)) is None:
            continue
        if not is_own(syntax.stores_into(other, name)):
            if any(map(is_own, syntax.variables(stored))):
                return True
        elif isinstance(other, ast.Assign) and isinstance(stored, ast.Name | ast.Attribute | ast.Subscript):
            return True  # only a second name for something
    reads = [read for read in reads_of(name) if is_own(read)]
    if any(uses for read in reads for uses, _ in _handovers(read)):
        return True
    if not isinstance(home, syntax.Function) or home not in map(syntax.scope, syntax.nodes_at(made)):
        return False
    return any(syntax.contains(result, read) for result in bindings.returned(home) for read in reads)


def _item_of(read: ast.expr) -> tuple[ast.expr, tuple[object, ...]]:
    """`log["loss"]` or `log.setdefault("loss", [])` for its `log`, with the keys."""
    above = syntax.parent(read)
    call = above and syntax.parent(above)
    item: ast.expr
    if isinstance(above, ast.Subscript) and above.value is read and not isinstance(above.slice, ast.Slice):
        item, key = above, above.slice
    elif isinstance(call, ast.Call) and call.func is above and syntax.calls(call, "setdefault") and call.args:
        item, key = call, call.args[0]
    else:
        return read, ()
    item, later = _item_of(item)
    return item, (key.value if isinstance(key, ast.Constant) else None, *later)


def _is_filled(item: ast.expr) -> bool:
    store = syntax.statement(item)
    stored = syntax.stored_value(store)
    if item not in syntax.targets(store) or stored is None or syntax.calls(stored, *_WITHOUT_GRAPH):
        return False
    converts = isinstance(stored, ast.Call) and syntax.text(stored.func) in ("float", "int", "str")
    return bool(syntax.variables(stored)) and not converts


def _handovers(item: ast.expr) -> Iterator[tuple[list[ast.expr], bool]]:
    """For each name that an expression is given: the places that use it, and whether it has other values."""
    above = syntax.parent(item)
    if isinstance(above, ast.Assign | ast.AnnAssign) and above.value is item:
        for target in syntax.targets(above):
            if isinstance(target, ast.Name):
                yield _uses(target.id, above)
            elif isinstance(target, ast.Attribute):
                yield _attribute_uses(target)
    call = syntax.parent(above) if isinstance(above, ast.keyword) else above
    if isinstance(call, ast.Call):
        for function in _callees(call):
            for parameter in (node for node in ast.walk(function.args) if isinstance(node, ast.arg)):
                if bindings.argument_for(parameter, call) is item:
                    uses, shared = _uses(parameter.arg, parameter)
                    yield uses, shared or _gets_others(parameter, call, item)


def _uses(name: str, definition: ast.AST) -> tuple[list[ast.expr], bool]:
    named = [node for node in ast.walk(syntax.scope(definition)) if isinstance(node, ast.Name) and node.id == name]
    reads = [node for node in named if type(node.ctx) is ast.Load or type(syntax.parent(node)) is ast.AugAssign]
    sources = {read: _rebindings(read) for read in reads}
    uses: dict[ast.expr, list[ast.AST]] = {read: found for read, found in sources.items() if definition in found}
    return list(uses), any(len(found) > 1 for found in uses.values())


def _rebindings(read: ast.Name) -> list[ast.AST]:
    """Without the statements that only add to it."""
    return [
        definition
        for definition in bindings.definitions(read)
        if not isinstance(definition, ast.Expr | ast.AugAssign)
        and not isinstance(syntax.stores_into(definition, read.id), ast.Subscript)
    ]


def _attribute_uses(target: ast.Attribute) -> tuple[list[ast.expr], bool]:
    owner = next((above for above in syntax.ancestors(target) if isinstance(above, ast.ClassDef)), None)
    region = owner or syntax.file_of(target).tree

    def spelled(context: type[ast.expr_context]) -> list[ast.expr]:
        return [node for node in syntax.variables(region, context) if syntax.text(node) == syntax.text(target)]

    return spelled(ast.Load), len(spelled(ast.Store)) > 1


def _callees(call: ast.Call) -> list[syntax.Function]:
    name = syntax.identifier(call.func)
    classes = [node for node in files.mentioning(f"class {name}") if isinstance(node, ast.ClassDef)]
    methods = [member for node in classes if node.name == name for member in node.body]
    constructors = [method for method in methods if isinstance(method, syntax.Function) and method.name == "__init__"]
    return constructors or [node for node in bindings.functions_called(call) if isinstance(node, syntax.Function)]


def _gets_others(parameter: ast.arg, call: ast.Call, item: ast.expr) -> bool:
    """Whether a call of the same name passes something else."""
    name = syntax.identifier(call.func)
    given = [
        bindings.argument_for(parameter, other)
        for other in files.mentioning(name)
        if isinstance(other, ast.Call) and syntax.calls(other, name)
    ]
    own = (parameter.arg, syntax.scope(parameter))  # what a recursive call passes on
    return len({_identity(argument) for argument in (item, *given) if argument} - {own}) > 1


def _identity(argument: ast.expr) -> tuple[str, object]:
    home = bindings.home(syntax.root_name(argument), argument)
    return syntax.text(argument), syntax.scope(argument) if home == "parameter" else home

"""Making a new tensor where one was overwritten."""

import ast

from gradsan.fix.edits import intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import Intent
from gradsan.source import files, syntax
from gradsan.source.effects import base, written_by

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_MOST_LAYERS = 3
_WITHOUT_OUT_OF_PLACE_FORM = ("copy_", "zero_", "fill_", "normal_", "uniform_", "fill_diagonal_")


def out_of_place(
    write: ast.AST, *, grad_mode: bool = True, is_refused: bool = False
) -> Intent | None:
    """Makes a write give a new tensor, if its target is a local that the function made itself.

    Other code may count on seeing the write, unless PyTorch refuses it anyway.
    """
    if isinstance(write, ast.Call) and (flag := syntax.keyword(write, "inplace")):
        if isinstance(syntax.parent(write), ast.Expr):
            return None  # the new tensor would be thrown away
        return intents.replace(flag.value, "False")
    statement = syntax.statement(write)
    target = written_by(write)
    variable = target.value if isinstance(target, ast.Subscript) else target
    if not isinstance(variable, ast.Name) or _is_seen_by_others(
        variable, statement, is_refused=is_refused
    ):
        return None
    if not grad_mode:
        return _clone_before_block(variable, statement)

    name = variable.id
    match write:
        case ast.AugAssign(target=ast.Name(), op=op, value=value) if type(op) in _OPERATORS:
            return intents.replace(write, f"{name} = {name} {_OPERATORS[type(op)]} {quote(value)}")
        case ast.Call(func=ast.Attribute() as method) if (
            method.attr not in _WITHOUT_OUT_OF_PLACE_FORM
        ):
            if not method.attr.endswith("_"):  # the write is through out=
                return None
            renamed = intents.replace(method, f"{quote(method.value)}.{method.attr[:-1]}")
            call = quote(write, [renamed])
            if not isinstance(syntax.parent(write), ast.Expr):
                return intents.replace(write, call)
            if target is not variable:
                return None
            return intents.replace(statement, f"{name} = {call}")
    return intents.insert_before(statement, f"{name} = {name}.clone()")


def _clone_before_block(variable: ast.Name, write: ast.stmt) -> Intent | None:
    """A tensor that is made under no_grad has no graph, so the copy is made ahead of the block."""
    for block in syntax.enclosing(write):
        if isinstance(block, ast.With):
            if any(syntax.contains(block, store) for store in scopes.definitions(variable)):
                return None
            return intents.insert_before(block, f"{variable.id} = {variable.id}.clone()")
    return None


def _is_seen_by_others(variable: ast.Name, write: ast.stmt, *, is_refused: bool) -> bool:
    """Whether the write may be meant to show through a caller's name, or a view or its base."""
    function = syntax.scope(write)
    later = []
    for read in syntax.variables(function):
        if isinstance(read, ast.Name) and syntax.start(read) >= syntax.end(write):
            later.append(read)
    only_writes = isinstance(write, ast.Expr | ast.AugAssign | ast.Assign)
    if only_writes and not syntax.loops(write) and variable.id not in map(syntax.identifier, later):
        return True  # the function never reads the result, so it must be meant for someone else
    returns = scopes.returns_something(function)
    if is_refused and returns:
        return False
    for value in scopes.values_of(variable):
        if isinstance(value, ast.arg):
            if not returns:
                return True
        elif _is_borrowed(base(value), later, write):
            return True
    return _has_view(variable, later) or _is_unpacked_state(variable)


def _has_view(variable: ast.Name, later: list[ast.Name]) -> bool:
    for read in later:
        if read.id == variable.id:
            continue
        for value in scopes.values_of(read):
            if isinstance(value, ast.expr) and syntax.identifier(base(value)) == variable.id:
                return True
    return False


def _is_unpacked_state(variable: ast.Name) -> bool:
    """As in `mean, var = self.mean, self.var` and `m, v = state["m"], state["v"]`."""
    for store in scopes.definitions(variable):
        target = syntax.stores_into(store, variable.id)
        if not (target and isinstance(store, ast.Assign) and isinstance(store.value, ast.Tuple)):
            continue
        match syntax.value_for(target):
            case ast.Attribute(value=ast.Name(id="self")):
                return True
            case ast.Subscript(slice=ast.Constant(value=str())):
                return True
    return False


def _is_borrowed(source: ast.expr, later: list[ast.Name], write: ast.stmt) -> bool:
    """A view of a local that the function made, and is done with, is as good as a new tensor."""
    if not isinstance(source, ast.Name) or syntax.loops(write):
        return isinstance(source, ast.Name | ast.Attribute)
    for value in scopes.values_of(source):
        if isinstance(value, ast.arg) or isinstance(base(value), ast.Name | ast.Attribute):
            return True
    return source.id in map(syntax.identifier, later)


def layers_out_of_place() -> list[Edits]:
    """Which layer wrote is not known, so the last few are tried one by one, and then all at once.

    A later layer is likelier to overwrite what another one has saved.
    """
    edits: Edits = []
    for node in files.mentioning("inplace"):
        flag = syntax.keyword(node, "inplace")
        if flag and syntax.text(flag.value) != "False" and syntax.calls_a_class(node):
            edits.append(intents.set_keyword(node, "inplace", "False"))
    edits.reverse()
    return [*([edit] for edit in edits[:_MOST_LAYERS]), edits]


def clone_at(use: ast.AST | None, identifiers: set[str]) -> Intent | None:
    """The op that saves the tensor gets a copy of its own."""
    if use is None:
        return None
    reads = syntax.reads_of(use, identifiers)
    if not reads:
        return None
    return intents.replace(reads[0], f"{quote(reads[0])}.clone()")


def clone_result(op: ast.AST | None) -> Intent | None:
    """Everyone else gets a copy of the result that the op has saved."""
    if isinstance(op, ast.Call | ast.BinOp) and not isinstance(syntax.parent(op), ast.Expr):
        return intents.call_method(op, "clone")
    return None

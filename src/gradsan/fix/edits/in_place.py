"""Making a new tensor where one was overwritten."""

import ast

from gradsan.fix.edits import intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import Intent
from gradsan.source import files, syntax
from gradsan.source.effects import base, written_by

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_MOST_LAYERS = 3
_NO_TWIN = ("copy_", "zero_", "fill_", "normal_", "uniform_", "fill_diagonal_")


def out_of_place(
    write: ast.AST, *, grad_mode: bool = True, is_refused: bool = False
) -> Intent | None:
    """Only for a local that the function made itself: others may count on seeing a write, unless PyTorch refuses it."""
    target, statement = written_by(write), syntax.statement(write)
    if isinstance(write, ast.Call) and (flag := syntax.keyword(write, "inplace")):
        return (
            None
            if isinstance(syntax.parent(write), ast.Expr)
            else intents.replace(flag.value, "False")
        )
    variable = target.value if isinstance(target, ast.Subscript) else target
    if not isinstance(variable, ast.Name) or _is_seen_by_others(
        variable, statement, is_refused=is_refused
    ):
        return None
    name = variable.id
    if not grad_mode:  # a new tensor made there would have no graph
        block = next(
            (above for above in syntax.enclosing(statement) if isinstance(above, ast.With)), None
        )
        is_bound = block and not any(
            syntax.contains(block, one) for one in scopes.definitions(variable)
        )
        return (
            intents.insert_before(block, f"{name} = {name}.clone()") if block and is_bound else None
        )
    if isinstance(write, ast.AugAssign) and target is variable and type(write.op) in _OPERATORS:
        return intents.replace(
            write, f"{name} = {name} {_OPERATORS[type(write.op)]} {quote(write.value)}"
        )
    if (
        isinstance(write, ast.Call)
        and isinstance(write.func, ast.Attribute)
        and write.func.attr not in _NO_TWIN
    ):
        if not write.func.attr.endswith("_"):  # the write is through out=
            return None
        twin = quote(
            write,
            [intents.replace(write.func, f"{quote(write.func.value)}.{write.func.attr[:-1]}")],
        )
        if syntax.parent(write) is statement and isinstance(statement, ast.Expr):
            return intents.replace(statement, f"{name} = {twin}") if target is variable else None
        return intents.replace(write, twin)
    return intents.insert_before(statement, f"{name} = {name}.clone()")


def _is_seen_by_others(variable: ast.Name, write: ast.stmt, *, is_refused: bool) -> bool:
    """Whether the write may be meant to show through another name: a caller's, or that of a view or its base."""
    names = [node for node in syntax.variables(syntax.scope(write)) if isinstance(node, ast.Name)]
    later = [node for node in names if syntax.start(node) >= syntax.end(write)]
    is_used = (
        any(node.id == variable.id for node in later)
        or syntax.loops(write)
        or not isinstance(write, ast.Expr | ast.AugAssign | ast.Assign)
    )
    if is_refused and scopes.returns_something(syntax.scope(write)):
        return not is_used
    sources = list(scopes.values_of(variable))
    is_borrowed = any(
        (
            not scopes.returns_something(syntax.scope(write))
            if isinstance(value, ast.arg)
            else _is_borrowed(base(value), later, write)
        )
        for value in sources
    )
    made_from = (
        value for node in later if node.id != variable.id for value in scopes.values_of(node)
    )
    has_view = any(
        isinstance(value, ast.expr) and syntax.identifier(base(value)) == variable.id
        for value in made_from
    )
    return not is_used or is_borrowed or has_view or _is_unpacked_state(variable)


def _is_unpacked_state(variable: ast.Name) -> bool:
    """As in `mean, var = self.mean, self.var` and `m, v = state["m"], state["v"]`."""
    for store in scopes.definitions(variable):
        target = syntax.stores_into(store, variable.id)
        if not (target and isinstance(store, ast.Assign) and isinstance(store.value, ast.Tuple)):
            continue
        match syntax.value_for(target):
            case (
                ast.Attribute(value=ast.Name(id="self"))
                | ast.Subscript(slice=ast.Constant(value=str()))
            ):
                return True
    return False


def _is_borrowed(source: ast.expr, later: list[ast.Name], write: ast.stmt) -> bool:
    """A view of a local that the function made, and is done with, is as good as a tensor of its own."""
    if not isinstance(source, ast.Name) or syntax.loops(write):
        return isinstance(source, ast.Name | ast.Attribute)
    is_own = all(
        isinstance(one, ast.expr) and not isinstance(base(one), ast.Name | ast.Attribute)
        for one in scopes.values_of(source)
    )
    return not is_own or any(name.id == source.id for name in later)


def layers_out_of_place() -> list[Edits]:
    """The layer that wrote is not known, so each is tried; a later one is likelier to spoil what another saved."""
    layers = [
        node
        for node in files.mentioning("inplace")
        if isinstance(node, ast.Call) and _is_in_place_layer(node)
    ]
    each: list[Edits] = [
        [intents.set_keyword(layer, "inplace", "False")] for layer in reversed(layers)
    ]
    return [*each[:_MOST_LAYERS], [edit for way in each for edit in way]]


def _is_in_place_layer(call: ast.Call) -> bool:
    flag = syntax.keyword(call, "inplace")
    return bool(
        flag and syntax.text(flag.value) != "False" and syntax.identifier(call)[:1].isupper()
    )


def clone_at(use: ast.AST | None, identifiers: set[str]) -> Intent | None:
    """The op that saves the tensor gets a copy of its own."""
    reads = (
        [read for read in syntax.variables(use) if syntax.identifier(read) in identifiers]
        if use
        else []
    )
    return intents.replace(reads[0], f"{quote(reads[0])}.clone()") if reads else None


def clone_result(op: ast.AST | None) -> Intent | None:
    """Everyone else gets a copy of the result that the op has saved."""
    is_used = isinstance(op, ast.Call | ast.BinOp) and not isinstance(syntax.parent(op), ast.Expr)
    return intents.call_method(op, "clone") if isinstance(op, ast.expr) and is_used else None

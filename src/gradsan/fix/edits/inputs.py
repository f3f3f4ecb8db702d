"""Making the input of a grad() call one that the forward pass went through."""

import ast

from gradsan.fix.edits import flow, intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import Intent
from gradsan.model.site import Stack
from gradsan.source import syntax


def flag_first(flag: ast.AST | None) -> Edits:
    """`x.requires_grad_()` moves above the first statement that computes with `x`."""
    statement = syntax.statement(flag) if flag else None
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=tensor))) | ast.Assign(
            [ast.Attribute(value=tensor)]
        ):
            name, body = syntax.text(tensor), syntax.block(statement)
        case _:
            return [None]
    first_use = None
    for item in reversed(body[: body.index(statement)]):
        if name in flow.writes(item):
            break
        if name in flow.reads(item):
            first_use = item
    if first_use is None:
        return [None]
    return [intents.delete(statement), intents.insert_before(first_use, quote(statement))]


def by_the_whole(call: Stack, made: ast.AST | None) -> Edits:
    """For `part = whole[index]`, a gradient by `part` becomes that by `whole`, indexed in the same way."""
    if not isinstance(made, ast.Subscript):
        return [None]
    region = syntax.scope(made)
    failing = next((node for node in syntax.nodes_at(call) if syntax.scope(node) is region), None)
    if not isinstance(failing, ast.Call) or not _gives_the_gradient(call, failing):
        return [None]
    derivatives = _Derivatives(syntax.text(failing.func), syntax.text(made.value))
    return derivatives.within(region) or [None]


def _gives_the_gradient(call: Stack, failing: ast.Call) -> bool:
    """Whether it is grad() itself, or a helper that returns `grad(...)[0]`."""
    inner, *callers = syntax.nodes_at(call)
    if inner is failing:
        return True
    taken = syntax.parent(inner)
    is_returned = isinstance(taken, ast.Subscript) and isinstance(syntax.parent(taken), ast.Return)
    return is_returned and callers[0] is failing


class _Derivatives:
    """Edits the calls of one function that take a derivative by a part of one tensor."""

    def __init__(self, function: str, whole: str) -> None:
        self.function, self.whole = function, whole

    def within(self, node: ast.AST) -> Edits:
        edits: Edits = []
        for child in ast.iter_child_nodes(node):
            if edit := self._edit(child):
                edits.append(edit)
            else:
                edits += self.within(child)
        return edits

    def _edit(self, gradient: ast.AST) -> Intent | None:
        call = gradient
        if isinstance(gradient, ast.Subscript) and syntax.calls(gradient.value, "grad"):
            call = gradient.value
        elif isinstance(syntax.parent(call), ast.Subscript) and syntax.calls(call, "grad"):
            return None
        if not (isinstance(call, ast.Call) and syntax.text(call.func) == self.function):
            return None
        if call is gradient and self.function.endswith("autograd.grad"):
            return None  # it gives a tuple
        for argument in call.args[1:]:
            if part := self._part(argument):
                changes = [intents.replace(argument, quote(part.value)), *self.within(call)]
                return intents.replace(
                    gradient, f"{quote(gradient, changes)}[{syntax.text(part.slice)}]"
                )
        return None

    def _part(self, argument: ast.expr) -> ast.Subscript | None:
        value: ast.expr | None = argument
        if isinstance(argument, ast.Name):
            stores = [
                syntax.stores_into(store, argument.id) for store in scopes.definitions(argument)
            ]
            value = syntax.value_for(stores[0]) if len(stores) == 1 and stores[0] else None
        if isinstance(value, ast.Subscript) and syntax.text(value.value) == self.whole:
            return value
        return None

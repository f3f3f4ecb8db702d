"""Making the input of a grad() call one that the forward pass went through."""

import ast

from gradsan.fix.edits import flow, intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import Intent
from gradsan.model.site import Stack
from gradsan.source import syntax


def flag_first(flag: ast.AST | None) -> Edits:
    """`x.requires_grad_()` moves above the first statement that computes with `x`."""
    if flag is None:
        return [None]
    statement = syntax.statement(flag)
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=tensor))):
            name = syntax.text(tensor)
        case ast.Assign(targets=[ast.Attribute(value=tensor)]):
            name = syntax.text(tensor)
        case _:
            return [None]
    body = syntax.block(statement)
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
    """For `part = whole[index]`, the gradient by `part` becomes that by `whole`, then indexed."""
    if not isinstance(made, ast.Subscript):
        return [None]
    region = syntax.scope(made)
    failing = syntax.node_in_scope(call, region)
    if not isinstance(failing, ast.Call) or not _gives_the_gradient(call, failing):
        return [None]
    derivatives = _Derivatives(syntax.text(failing.func), syntax.text(made.value))
    return derivatives.within(region) or [None]


def _gives_the_gradient(call: Stack, failing: ast.Call) -> bool:
    """Whether the failing call is grad() itself, or a helper that returns `grad(...)[0]`."""
    inner, *callers = syntax.nodes_at(call)
    if inner is failing:
        return True
    taken = syntax.parent(inner)
    is_returned = isinstance(taken, ast.Subscript) and isinstance(syntax.parent(taken), ast.Return)
    return is_returned and callers[0] is failing


class _Derivatives:
    """Edits the calls of one function that take a derivative by a part of one tensor."""

    def __init__(self, function: str, whole: str) -> None:
        self.function = function
        self.whole = whole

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
                indexed = f"{quote(gradient, changes)}[{syntax.text(part.slice)}]"
                return intents.replace(gradient, indexed)
        return None

    def _part(self, argument: ast.expr) -> ast.Subscript | None:
        """The `whole[index]` that an argument is, or that was assigned to it."""
        value: ast.expr | None = argument
        if isinstance(argument, ast.Name):
            value = _only_value(argument)
        if isinstance(value, ast.Subscript) and syntax.text(value.value) == self.whole:
            return value
        return None


def _only_value(name: ast.Name) -> ast.expr | None:
    definitions = scopes.definitions(name)
    if len(definitions) != 1:
        return None
    target = syntax.stores_into(definitions[0], name.id)
    return syntax.value_for(target) if target else None

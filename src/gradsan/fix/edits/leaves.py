"""Making a tensor a leaf, and keeping it one."""

import ast

from gradsan.fix.edits import contexts, flow, intents
from gradsan.fix.edits.intents import INDENT, Edits, quote
from gradsan.model.intent import NN, Intent, new_call
from gradsan.source import syntax

_DESCENTS = {ast.Sub: "-=", ast.Add: "+="}


def _assigned_value(node: ast.AST | None) -> ast.expr | None:
    """The value, or the item of a tuple or list, that the node's statement assigns or returns."""
    if node is None:
        return None
    statement = syntax.statement(node)
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return):
        return None
    if isinstance(statement.value, ast.Tuple | ast.List):
        return syntax.member_of(statement.value.elts, node)
    if isinstance(statement.value, ast.ListComp):
        return statement.value.elt
    return statement.value


def _without_flag(value: ast.expr) -> Edits:
    """Takes each `requires_grad=` and `.requires_grad_()` out of an expression."""
    calls = syntax.find_all(value, ast.Call)
    edits: Edits = []
    for call in calls:
        if dropped := intents.drop_keyword(call, "requires_grad"):
            edits.append(dropped)
    for call in calls:
        match call.func:
            case ast.Attribute(value=tensor, attr="requires_grad_"):
                edits.append(intents.replace(call, quote(tensor)))
    return edits


def flag_last(made: ast.AST | None) -> Intent | None:
    """Moves requires_grad_() or nn.Parameter outside the ops, so that their result is the leaf."""
    value = _assigned_value(made)
    if value is None:
        return None
    for call in syntax.find_all(value, ast.Call):
        if syntax.calls(call, "Parameter") and call.args and call is not value:
            bare = quote(value, [intents.replace(call, quote(call.args[0]))])
            return intents.replace(value, f"{syntax.text(call.func)}({bare})")
    flags = _without_flag(value)
    bare = quote(value, flags)
    if not flags:
        bare += ".detach()"
    return intents.replace(value, f"{bare}.{new_call('requires_grad_')}()")


def as_parameter(value: ast.expr) -> Intent:
    return intents.replace(value, f"{NN}.Parameter({quote(value, _without_flag(value))})")


def require_grad(made: ast.AST | None) -> Intent | None:
    value = _assigned_value(made)
    return intents.call_method(value, "requires_grad_") if value else None


def zero_with_grad(zero: ast.AST | None) -> Intent | None:
    """Lets backward() accept a constant that stands in for a loss. It leads to no weight."""
    if not isinstance(zero, ast.Call) or not _is_floating(zero):
        return None
    flagged = quote(zero, [intents.set_keyword(zero, "requires_grad", "True")])
    names = flow.writes(syntax.statement(zero))
    for node in syntax.own_nodes(syntax.scope(zero)):
        if isinstance(node, ast.AugAssign) and names & flow.writes(node):
            return intents.replace(zero, f"{flagged}.clone()")  # a leaf cannot be added to in place
    return intents.set_keyword(zero, "requires_grad", "True")


def _is_floating(zero: ast.Call) -> bool:
    if syntax.calls(zero, "zeros", "new_zeros"):
        return True
    if not syntax.calls(zero, "tensor") or not zero.args:
        return False
    for constant in syntax.find_all(zero.args[0], ast.Constant):
        if isinstance(constant.value, float):
            return True
    return syntax.keyword(zero, "dtype") is not None


def update_in_place(update: ast.AST | None, *, clear: bool) -> Edits:
    """`w = w - lr * w.grad` becomes `w -= lr * w.grad`, as do the like statements beside it."""
    if update is None:
        return [None]
    edits: Edits = []
    for statement in syntax.block(syntax.statement(update)):
        match statement:
            case ast.Assign([target], ast.BinOp(left, op, step)) if type(op) in _DESCENTS:
                name = syntax.text(target)
            case _:
                continue
        if syntax.text(left) not in (name, f"{name}.data") or f"{name}.grad" not in syntax.text(
            step
        ):
            continue
        lines = [f"{name} {_DESCENTS[type(op)]} {quote(step)}"]
        if not contexts.without_grad(statement):
            lines = [contexts.NO_GRAD, INDENT + lines[0]]
        if clear:
            lines.append(f"{name}.grad = None")
        edits.append(intents.replace(statement, *lines))
    return edits or [None]

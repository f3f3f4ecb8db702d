"""Making a tensor a leaf, and keeping it one."""

import ast

from gradsan.fix.edits import contexts, flow, intents
from gradsan.fix.edits.intents import INDENT, Edits, quote
from gradsan.model.intent import NN, Intent, new_call
from gradsan.source import syntax

_DESCENTS = {ast.Sub: "-=", ast.Add: "+="}


def _assigned_value(node: ast.AST | None) -> ast.expr | None:
    statement = syntax.statement(node) if node else None
    if not (
        node and isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return) and statement.value
    ):
        return None
    if isinstance(statement.value, ast.Tuple | ast.List):
        return next((item for item in statement.value.elts if syntax.contains(item, node)), None)
    return statement.value.elt if isinstance(statement.value, ast.ListComp) else statement.value


def _without_flag(value: ast.expr) -> list[Intent | None]:
    calls = [node for node in ast.walk(value) if isinstance(node, ast.Call)]
    flagged: Edits = [intents.drop_keyword(call, "requires_grad") for call in calls]
    for call in calls:
        if isinstance(call.func, ast.Attribute) and call.func.attr == "requires_grad_":
            flagged.append(intents.replace(call, quote(call.func.value)))
    return [intent for intent in flagged if intent]


def flag_last(made: ast.AST | None) -> Intent | None:
    """The op first, then requires_grad_() or nn.Parameter."""
    if (value := _assigned_value(made)) is None:
        return None
    for call in ast.walk(value):
        if (
            isinstance(call, ast.Call)
            and syntax.calls(call, "Parameter")
            and call.args
            and call is not value
        ):
            bare = quote(value, [intents.replace(call, quote(call.args[0]))])
            return intents.replace(value, f"{syntax.text(call.func)}({bare})")
    flags = _without_flag(value)
    return intents.replace(
        value, f"{quote(value, flags)}{'' if flags else '.detach()'}.{new_call('requires_grad_')}()"
    )


def as_parameter(value: ast.expr) -> Intent:
    return intents.replace(value, f"{NN}.Parameter({quote(value, _without_flag(value))})")


def require_grad(made: ast.AST | None) -> Intent | None:
    value = _assigned_value(made)
    return intents.call_method(value, "requires_grad_") if value else None


def zero_with_grad(zero: ast.AST | None) -> Intent | None:
    """A constant that stands in for a loss becomes one that backward() takes, and that leads to no weight."""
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
    if not (syntax.calls(zero, "tensor") and zero.args):
        return False
    has_a_float = any(
        isinstance(getattr(node, "value", None), float) for node in ast.walk(zero.args[0])
    )
    return has_a_float or syntax.keyword(zero, "dtype") is not None


def update_in_place(update: ast.AST | None, *, clear: bool) -> Edits:
    """`w = w - lr * w.grad` becomes `w -= lr * w.grad`, as do the like statements beside it."""
    edits: Edits = []
    for statement in syntax.block(syntax.statement(update)) if update else ():
        match statement:
            case ast.Assign(
                targets=[target],
                value=ast.BinOp(left=left, op=ast.Sub() | ast.Add() as op, right=step),
            ):
                name = syntax.text(target)
                if syntax.text(left) in (name, f"{name}.data") and f"{name}.grad" in syntax.text(
                    step
                ):
                    lines = [f"{name} {_DESCENTS[type(op)]} {quote(step)}"]
                    if not contexts.without_grad(statement):
                        lines = [contexts.NO_GRAD, INDENT + lines[0]]
                    edits.append(
                        intents.replace(statement, *lines, *[f"{name}.grad = None"] * clear)
                    )
    return edits or [None]

"""Changing which statements a `with` block covers."""

import ast
from collections.abc import Iterable

from gradsan.fix.edits import flow, intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import TORCH
from gradsan.model.site import Stack, innermost
from gradsan.source import effects, files, order, syntax

NO_GRAD = f"with {TORCH}.no_grad():"
_GRAD_OFF = ("no_grad", "inference_mode", "set_grad_enabled")


def around(node: ast.AST, *names: str) -> ast.With | None:
    """The nearest block of its function that enters one of these contexts, and nothing else."""
    blocks = (
        above
        for above in syntax.enclosing(node)
        if isinstance(above, ast.With) and len(above.items) == 1
    )
    return next(
        (block for block in blocks if syntax.calls(block.items[0].context_expr, *names)), None
    )


def without_grad(node: ast.AST) -> ast.With | None:
    return around(node, *_GRAD_OFF)


def enter_in_each_step(backward: Stack, name: str) -> Edits:
    """A block around the training loop becomes one around each forward pass."""
    for call in syntax.nodes_at(backward):
        block, loop = around(call, name), next(iter(syntax.loops(call)), None)
        if (
            block
            and isinstance(loop, syntax.Loop)
            and len(block.body) == 1
            and syntax.contains(block, loop)
        ):
            last = syntax.member_of(loop.body, call) or loop.body[-1]
            forward = loop.body[: loop.body.index(last)]
            while forward and syntax.calls(getattr(forward[-1], "value", None), "zero_grad"):
                forward.pop()
            while forward and syntax.calls(getattr(forward[0], "value", None), "zero_grad"):
                forward.pop(0)
            if (
                sum(isinstance(node, ast.Call) for node in ast.walk(last)) > 1 or not forward
            ):  # it computes, too
                forward = loop.body[: loop.body.index(last) + 1]
            header = f"with {quote(block.items[0].context_expr)}:"
            if block.items[0].optional_vars:
                return [None]
            return intents.rerun([intents.unwrap(block), *intents.wrap(header, forward)])
    return [None]


def with_grad(stack: Stack) -> Edits:
    """Takes the code at a stack out of no_grad, with what follows it in that block."""
    for node in syntax.nodes_at(stack):
        if (block := without_grad(node)) and (first := syntax.member_of(block.body, node)):
            if first is block.body[0]:
                return [intents.unwrap(block)]
            return [
                edit
                for item in block.body[block.body.index(first) :]
                for edit in intents.move_after(item, block)
            ]
        for decorator in getattr(syntax.scope(node), "decorator_list", ()):
            if syntax.identifier(decorator) in _GRAD_OFF:
                return [intents.undecorate(decorator)]
    return [None]


def switch_off_for_one_function(switch: ast.AST | None) -> Edits:
    """`torch.set_grad_enabled(False)` becomes a block that ends with its function."""
    statement = syntax.parent(switch) if switch else None
    if not (
        isinstance(statement, ast.Expr)
        and isinstance(function := syntax.parent(statement), syntax.Function)
    ):
        return [None]
    rest = function.body[function.body.index(statement) + 1 :]
    return [intents.delete(statement), *intents.wrap(NO_GRAD, rest)] if rest else [None]


def round_update(write: Stack) -> Edits:
    """Puts a write into a tensor under no_grad, with the loops that do nothing else, as in a running average."""
    node = files.node_at(innermost(write))
    if node is None or not _only_writes(statement := syntax.statement(node)):
        return [None]
    written = {
        syntax.root_name(target)
        for target in map(effects.written_by, ast.walk(statement))
        if target
    }
    for item in syntax.block(statement):
        computes = isinstance(item, ast.Assign) and isinstance(item.value, ast.Call | ast.BinOp)
        if computes and written & flow.writes(item):
            return [None]  # the tensor is made anew here, and has its graph before the write
    while isinstance(outer := syntax.parent(statement), ast.For | ast.If) and _only_writes(outer):
        if syntax.is_elif(outer):
            break
        statement = outer
    return intents.wrap(NO_GRAD, [statement])


def _only_writes(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.For | ast.If):
        return all(map(_only_writes, statement.body + statement.orelse))
    return isinstance(statement, ast.Expr) and effects.written_by(statement.value) is not None


def round_rollout(forward: Iterable[Stack], training: Iterable[Stack]) -> Edits:
    """Puts the loops that collect the results of some forward passes under no_grad, if `training` runs in none."""
    needed = {loop for stack in training for loop in order.loops_of(stack)}
    rollouts = []
    for stack in forward:
        loops = [loop for loop in order.loops_of(stack) if loop not in needed and _collects(loop)]
        if not loops:
            return [None]
        rollouts.append(syntax.statement(loops[-1]))
    return [edit for loop in dict.fromkeys(rollouts) for edit in intents.wrap(NO_GRAD, [loop])] or [
        None
    ]


def _collects(loop: ast.AST) -> bool:
    # A generator would leave grad mode off for its caller, and a model's own loop also serves its other callers.
    if not isinstance(loop, syntax.Loop) or getattr(syntax.scope(loop), "name", "") == "forward":
        return False
    if any(
        isinstance(node, ast.Yield) or syntax.calls(node, "backward", "grad")
        for node in ast.walk(loop)
    ):
        return False
    for node in ast.walk(loop):
        if isinstance(node, ast.Expr) and syntax.targets(node):
            return True
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return True
    return False

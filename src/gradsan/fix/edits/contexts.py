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
    for above in syntax.enclosing(node):
        match above:
            case ast.With(items=[item]) if syntax.calls(item.context_expr, *names):
                return above
    return None


def without_grad(node: ast.AST) -> ast.With | None:
    return around(node, *_GRAD_OFF)


def enter_in_each_step(backward: Stack, name: str) -> Edits:
    """A block around the training loop becomes one around each forward pass."""
    for call in syntax.nodes_at(backward):
        block = around(call, name)
        loop = syntax.innermost_loop(call)
        if block is None or not isinstance(loop, syntax.Loop):
            continue
        if len(block.body) != 1 or not syntax.contains(block, loop):
            continue
        if block.items[0].optional_vars:
            return [None]
        header = f"with {quote(block.items[0].context_expr)}:"
        wrapped = intents.wrap(header, _forward_pass(loop.body, call))
        return intents.rerun([intents.unwrap(block), *wrapped])
    return [None]


def _forward_pass(step: list[ast.stmt], backward: ast.AST) -> list[ast.stmt]:
    """The statements of a step that compute the loss."""
    last = syntax.member_of(step, backward) or step[-1]
    forward = step[: step.index(last)]
    while forward and _is_zero_grad(forward[-1]):
        forward.pop()
    while forward and _is_zero_grad(forward[0]):
        forward.pop(0)
    calls = sum(isinstance(node, ast.Call) for node in ast.walk(last))
    if calls > 1 or not forward:  # as in `criterion(model(x), y).backward()`
        return step[: step.index(last) + 1]
    return forward


def _is_zero_grad(statement: ast.stmt) -> bool:
    return syntax.calls(getattr(statement, "value", None), "zero_grad")


def with_grad(stack: Stack) -> Edits:
    """Takes the code at a stack out of no_grad, with what follows it in that block."""
    for node in syntax.nodes_at(stack):
        block = without_grad(node)
        if block and (first := syntax.member_of(block.body, node)):
            if first is block.body[0]:
                return [intents.unwrap(block)]
            return intents.move_all_after([first, *syntax.following(first)], block)
        for decorator in syntax.decorators(syntax.scope(node)):
            if syntax.identifier(decorator) in _GRAD_OFF:
                return [intents.undecorate(decorator)]
    return [None]


def switch_off_for_one_function(switch: ast.AST | None) -> Edits:
    """`torch.set_grad_enabled(False)` becomes a block that ends with its function."""
    if switch is None:
        return [None]
    statement = syntax.parent(switch)
    if not isinstance(statement, ast.Expr):
        return [None]
    rest = syntax.following(statement)
    if not rest or not isinstance(syntax.parent(statement), syntax.Function):
        return [None]
    return [intents.delete(statement), *intents.wrap(NO_GRAD, rest)]


def no_grad_around_update(write: Stack) -> Edits:
    """Puts a write under no_grad, with the loops that do nothing else, as in a running average."""
    node = files.node_at(innermost(write))
    if node is None:
        return [None]
    statement = syntax.statement(node)
    if not _only_writes(statement) or _writes_into_a_new_tensor(statement):
        return [None]
    while True:
        outer = syntax.parent(statement)
        if (
            not isinstance(outer, ast.For | ast.If)
            or not _only_writes(outer)
            or syntax.is_elif(outer)
        ):
            return intents.wrap(NO_GRAD, [statement])
        statement = outer


def _writes_into_a_new_tensor(statement: ast.stmt) -> bool:
    """A tensor that the same block computes has its graph before the write, no_grad or not."""
    targets = map(effects.written_by, ast.walk(statement))
    written = {syntax.root_name(target) for target in targets if target}
    for item in syntax.block(statement):
        match item:
            case ast.Assign(value=ast.Call() | ast.BinOp()) if written & flow.writes(item):
                return True
    return False


def _only_writes(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.For | ast.If):
        return all(map(_only_writes, statement.body + statement.orelse))
    return isinstance(statement, ast.Expr) and effects.written_by(statement.value) is not None


def no_grad_around_rollout(forward: Iterable[Stack], training: Iterable[Stack]) -> Edits:
    """Puts the loops that collect the results of some forward passes under no_grad.

    A loop in which any of the `training` stacks runs is left as it is.
    """
    training_loops: set[ast.AST] = set()
    for stack in training:
        training_loops.update(order.loops_of(stack))
    rollouts = []
    for stack in forward:
        outermost = None
        for loop in order.loops_of(stack):
            if loop not in training_loops and _collects(loop):
                outermost = loop
        if outermost is None:
            return [None]
        rollouts.append(syntax.statement(outermost))
    edits: Edits = []
    for rollout in dict.fromkeys(rollouts):
        edits += intents.wrap(NO_GRAD, [rollout])
    return edits or [None]


def _collects(loop: ast.AST) -> bool:
    """Whether a loop fills a container, and can safely run without grad mode."""
    if not isinstance(loop, syntax.Loop):
        return False
    if getattr(syntax.scope(loop), "name", "") == "forward":
        return False  # a model's own loop also serves its other callers
    if syntax.has_yield(loop):
        return False  # a generator would leave grad mode off for its caller
    if syntax.has_call(loop, "backward", "grad"):
        return False
    for node in ast.walk(loop):
        if isinstance(node, ast.Expr) and syntax.targets(node):
            return True
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            return True
    return False

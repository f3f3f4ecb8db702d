"""Adding and moving step() and zero_grad(), and the statements that have to come after an update."""

import ast

from gradsan.fix.edits import flow, intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import new_call
from gradsan.model.site import Site, Stack, innermost
from gradsan.source import files, order, syntax


def _statement(site: Site | None) -> ast.stmt | None:
    return syntax.statement(node) if (node := files.node_at(site)) else None


def _beside(statement: ast.stmt, stack: Stack) -> ast.stmt | None:
    """The statement of the same block that leads to the stack."""
    return next(
        filter(
            None,
            (syntax.member_of(syntax.block(statement), node) for node in syntax.nodes_at(stack)),
        ),
        None,
    )


def clear_before(call: Stack, step: Site | None, optimizer: str) -> Edits:
    stepping = _statement(step)
    first = stepping and _beside(stepping, call)
    is_plain = first and not isinstance(first, syntax.Loop)
    return [
        intents.insert_before(first, f"{optimizer}.{new_call('zero_grad')}()")
        if first and is_plain
        else None
    ]


def clear_after(step: Site | None, optimizer: str) -> Edits:
    stepping = _statement(step)
    return [
        intents.insert_after(stepping, f"{optimizer}.{new_call('zero_grad')}()")
        if stepping
        else None
    ]


def clear_by_hand(update: Site | None) -> Edits:
    updating = _statement(update)
    body = (
        [item for item in syntax.block(updating) if not hasattr(item, "body")] if updating else []
    )
    reads = [
        read
        for item in body
        for read in syntax.variables(item)
        if syntax.identifier(read) == "grad"
    ]
    lines = [f"{gradient} = None" for gradient in dict.fromkeys(map(syntax.text, reads))]
    return [intents.insert_after(syntax.statement(reads[-1]), *lines) if reads else None]


def _end_of_gradients(backward: ast.stmt) -> ast.stmt:
    """Clipping and unscaling belong between a backward call and its step."""
    body = syntax.block(backward)
    for following in body[body.index(backward) + 1 :]:
        if (
            flow.clears_gradients(following)
            or flow.trains(following)
            or not flow.handles_gradients(following)
        ):
            break
        backward = following
    return backward


def move(moved: Site | None, anchor: Site | None, *, after_clipping: bool = False) -> Edits:
    """To just after the anchor."""
    statement, place = _statement(moved), _statement(anchor)
    if (
        not isinstance(statement, ast.Expr)
        or place is None
        or syntax.scope(statement) is not syntax.scope(place)
    ):
        return [None]
    return intents.move_after(statement, _end_of_gradients(place) if after_clipping else place)


def step_after(step: Site | None, first: Stack, second: Stack) -> Edits:
    """Moves an update from between two backward calls to below the second, also where helpers make all three."""
    if (calls := order.meeting(first, second)) and (stepping := files.node_at(step)):
        before, after = map(syntax.statement, calls)
        body, helper = syntax.block(after), getattr(syntax.scope(stepping), "name", "")
        between = body[body.index(before) + 1 : body.index(after)] if before in body else []
        for item in between:
            if (
                isinstance(item, ast.Expr)
                and syntax.calls(item.value, helper)
                and not syntax.contains(item, stepping)
            ):
                return intents.move_after(item, _end_of_gradients(after))
    return move(step, innermost(second), after_clipping=True)


def add_step(backward: Site | None, optimizer: str) -> Edits:
    if (call := _statement(backward)) is None:
        return [None]
    return [intents.insert_after(_end_of_gradients(call), f"{optimizer}.{new_call('step')}()")]


def compute_after(forward: Stack, update: Stack) -> Edits:
    """Moves the statement of a forward pass, and those that go on from its result, below an update."""
    for first in map(syntax.statement, syntax.nodes_at(forward)):
        body, updating = syntax.block(first), _beside(first, update)
        if updating is None or body.index(updating) <= body.index(first):
            continue
        moved = [first]
        for item in body[body.index(first) + 1 : body.index(updating) + 1]:
            if any(flow.reads(item) & flow.writes(one) for one in moved):
                moved.append(item)
            elif any(flow.writes(item) & (flow.reads(one) | flow.writes(one)) for one in moved):
                return [None]
        if updating not in moved and all(
            isinstance(item, ast.Assign | ast.AugAssign) for item in moved
        ):
            return [*map(intents.delete, moved), intents.insert_after(updating, *map(quote, moved))]
    return [None]

"""Adding and moving step() and zero_grad(), and the statements that must follow an update."""

import ast

from gradsan.fix.edits import flow, intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.intent import new_call
from gradsan.model.site import Site, Stack, innermost
from gradsan.source import files, order, syntax


def _statement(site: Site | None) -> ast.stmt | None:
    node = files.node_at(site)
    return syntax.statement(node) if node else None


def _beside(statement: ast.stmt, stack: Stack) -> ast.stmt | None:
    """The statement of the same block that leads to the stack."""
    members = syntax.members_of(syntax.block(statement), syntax.nodes_at(stack))
    return members[0] if members else None


def clear_before(call: Stack, step: Site | None, optimizer: str) -> Edits:
    stepping = _statement(step)
    if stepping is None:
        return [None]
    first = _beside(stepping, call)
    if first is None or isinstance(first, syntax.Loop):
        return [None]
    return [intents.insert_before(first, f"{optimizer}.{new_call('zero_grad')}()")]


def clear_after(step: Site | None, optimizer: str) -> Edits:
    stepping = _statement(step)
    if stepping is None:
        return [None]
    return [intents.insert_after(stepping, f"{optimizer}.{new_call('zero_grad')}()")]


def clear_by_hand(update: Site | None) -> Edits:
    """Sets each .grad that the block of a hand-written update reads to None afterwards."""
    updating = _statement(update)
    if updating is None:
        return [None]
    reads = []
    for item in syntax.block(updating):
        if not hasattr(item, "body"):
            reads += syntax.reads_of(item, {"grad"})
    if not reads:
        return [None]
    lines = [f"{gradient} = None" for gradient in dict.fromkeys(map(syntax.text, reads))]
    return [intents.insert_after(syntax.statement(reads[-1]), *lines)]


def _end_of_gradients(backward: ast.stmt) -> ast.stmt:
    """The last of the statements that clip or unscale right after a backward call, or that call."""
    last = backward
    for item in syntax.following(backward):
        if flow.clears_gradients(item) or flow.trains(item) or not flow.handles_gradients(item):
            break
        last = item
    return last


def move(moved: Site | None, anchor: Site | None, *, after_clipping: bool = False) -> Edits:
    """Moves a call to just after the anchor, within one function."""
    statement = _statement(moved)
    place = _statement(anchor)
    if not isinstance(statement, ast.Expr) or place is None:
        return [None]
    if syntax.scope(statement) is not syntax.scope(place):
        return [None]
    if after_clipping:
        place = _end_of_gradients(place)
    return intents.move_after(statement, place)


def step_after(step: Site | None, first: Stack, second: Stack) -> Edits:
    """Moves an update from between two backward calls to below the second."""
    calls = order.meeting(first, second)
    stepping = files.node_at(step)
    if calls and stepping:  # a helper may take the step, and then its call is what moves
        before, after = map(syntax.statement, calls)
        helper = getattr(syntax.scope(stepping), "name", "")
        later = syntax.following(before)
        between = later[: later.index(after)] if after in later else []
        for item in between:
            calls_helper = isinstance(item, ast.Expr) and syntax.calls(item.value, helper)
            if calls_helper and not syntax.contains(item, stepping):
                return intents.move_after(item, _end_of_gradients(after))
    return move(step, innermost(second), after_clipping=True)


def add_step(backward: Site | None, optimizer: str) -> Edits:
    call = _statement(backward)
    if call is None:
        return [None]
    return [intents.insert_after(_end_of_gradients(call), f"{optimizer}.{new_call('step')}()")]


def compute_after(forward: Stack, update: Stack) -> Edits:
    """Moves the statement of a forward pass, and those that use its result, below an update."""
    for first in syntax.statements_at(forward):
        updating = _beside(first, update)
        later = syntax.following(first)
        if updating is None or updating not in later:
            continue
        moved = [first]
        for item in later[: later.index(updating) + 1]:
            if flow.reads(item) & flow.writes(*moved):
                moved.append(item)
            elif flow.writes(item) & (flow.reads(*moved) | flow.writes(*moved)):
                return [None]
        only_assign = all(isinstance(item, ast.Assign | ast.AugAssign) for item in moved)
        if only_assign and updating not in moved:
            return [*map(intents.delete, moved), intents.insert_after(updating, *map(quote, moved))]
    return [None]

"""Giving the second loss of a step a forward pass of its own."""

import ast
from collections.abc import Collection

from gradsan.fix.edits import flow, intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.site import Stack
from gradsan.source import order, syntax


def after_update(
    first: Stack, update: Stack, second: Stack, shared: Collection[Stack], own: Collection[Stack]
) -> Edits:
    """Runs the statements of the `shared` nodes again after the update.

    The statements of the second loss's `own` nodes follow them.
    """
    calls = order.meeting(first, second)
    if calls is None:
        return [None]
    body = syntax.block(syntax.statement(calls[1]))
    passed = _members(body, [first, update])
    if not passed or syntax.member_of(body, calls[1]) in passed:
        return [None]
    barrier = passed[-1]
    earlier = body[: body.index(barrier) + 1]
    copied = _members(earlier, shared)
    rerun = _members(earlier, [*shared, *own])
    if not copied or not _have_the_same_inputs(rerun, earlier):
        return [None]
    moved = [item for item in rerun if item not in copied and not _is_read(item, earlier, rerun)]
    inserted = intents.insert_after(barrier, *map(quote, rerun))
    return intents.rerun([*map(intents.delete, moved), inserted])


def _members(body: list[ast.stmt], stacks: Collection[Stack]) -> list[ast.stmt]:
    """The statements of the block that lead to these places, in order."""
    return sorted(syntax.members_of(body, syntax.nodes_at_all(stacks)), key=body.index)


def _have_the_same_inputs(statements: list[ast.stmt], body: list[ast.stmt]) -> bool:
    """`x = trunk(x)` would get its own result the second time."""
    made: set[str] = set()
    for item in statements:
        inputs = flow.inputs(item) - made
        if inputs & flow.writes(*body[body.index(item) :]):
            return False
        made |= flow.writes(item)
    return True


def _is_read(item: ast.stmt, body: list[ast.stmt], ignored: list[ast.stmt]) -> bool:
    """Whether a statement that stays needs the item's result, directly or through others."""
    results = flow.writes(item)
    for later in body[body.index(item) + 1 :]:
        if flow.reads(later) & results:
            if later not in ignored:
                return True
            results |= flow.writes(later)
    return False

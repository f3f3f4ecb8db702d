"""The edits that several kinds make to all of the reused values at once."""

from gradsan.fix.edits import calls, detach, stores
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value
from gradsan.model.events import Call
from gradsan.model.site import Stack


def detach_at_stores(values: list[Value]) -> Edits:
    edits: Edits = []
    for value in values:
        for store in stores.stores_of(value):
            edits += stores.in_store(store, value)
    return edits


def detach_in_loss(values: list[Value], users: list[Stack]) -> Edits:
    edits: Edits = []
    for value in values:
        edits += detach.in_loss(value, users)
    return edits


def drop_retain(call: Call) -> Edits:
    """Empty if retain_graph=True is not written in the user's call."""
    edit = calls.drop_retain(calls.call_at(call.stack))
    return [edit] if edit else []

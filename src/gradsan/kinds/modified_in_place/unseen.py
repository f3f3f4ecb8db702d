"""The words and the edit for a write that PyTorch's own check misses."""

import ast

from gradsan.fix.edits import intents
from gradsan.model.finding import Finding, Fix
from gradsan.model.intent import Intent
from gradsan.model.probed import UnseenWrite
from gradsan.model.site import innermost
from gradsan.model.words import quoted
from gradsan.source import files, syntax
from gradsan.source.excerpts import event


def finding(write: UnseenWrite) -> Finding:
    origin, trigger = innermost(write.written), innermost(write.call.stack)
    node = files.node_at(origin)
    data = node if isinstance(node, ast.Attribute) and node.attr == "data" else None
    names = [syntax.text(data.value)] if data else []
    way = "NumPy" if write.way == "numpy" else ".data"
    message = f"{quoted(names, 'a tensor')} is changed through {way} after {write.op} has saved it"
    result = Finding("modified-in-place", message, names=names, origin=origin, trigger=trigger)
    result.events = [
        event("saved", innermost(write.saved), point=True),
        event("changed", origin, point=True),
        event("read", trigger, write.call.step),
    ]
    result.why = f"PyTorch does not notice a write through {way}, so backward() silently uses the new values."
    summary = "Make a new tensor in place of the write, or write only after backward()."
    patches = (
        intents.patches([_rebind(data)]) if write.way == "data=" and not write.is_parameter else []
    )
    effect = "The gradient is then that of the loss."
    result.fixes = [Fix("out-of-place", summary, effect, patches, changes="gradients")]
    return result


def _rebind(data: ast.Attribute | None) -> Intent | None:
    """`self.u.data = new` becomes `self.u = new.detach()`."""
    statement = data and syntax.statement(data)
    if not (data and isinstance(statement, ast.Assign) and isinstance(data.value, ast.Attribute)):
        return None
    return intents.replace(
        statement, f"{intents.quote(data.value)} = {intents.quote(statement.value)}.detach()"
    )

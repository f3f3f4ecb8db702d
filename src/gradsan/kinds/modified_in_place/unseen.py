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
    origin = innermost(write.written)
    trigger = innermost(write.call.stack)
    summary = "Make a new tensor in place of the write, or write only after backward()."
    effect = "The gradient is then that of the loss."
    fix = Fix("out-of-place", summary, effect, changes="gradients")
    names = []
    node = files.node_at(origin)
    if isinstance(node, ast.Attribute) and node.attr == "data":
        names.append(syntax.text(node.value))
        if write.route == "data=" and not write.is_parameter:
            fix.patches = intents.patches([_rebind(node)])

    route = "NumPy" if write.route == "numpy" else ".data"
    tensor = quoted(names, "a tensor")
    message = f"{tensor} is changed through {route} after {write.op} has saved it"
    result = Finding("modified-in-place", message, "warning", names, origin, trigger, [fix])
    result.events = [
        event("saved", innermost(write.saved), point=True),
        event("changed", origin, point=True),
        event("read", trigger, write.call.step),
    ]
    result.why = (
        f"PyTorch does not notice a write through {route}, so backward() silently uses the new"
        " values."
    )
    return result


def _rebind(data: ast.Attribute) -> Intent | None:
    """`self.u.data = new` becomes `self.u = new.detach()`."""
    statement = syntax.statement(data)
    if not isinstance(statement, ast.Assign) or not isinstance(data.value, ast.Attribute):
        return None
    target = intents.quote(data.value)
    return intents.replace(statement, f"{target} = {intents.quote(statement.value)}.detach()")

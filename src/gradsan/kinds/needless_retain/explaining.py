"""The words, figures, picture and edit of a needless retain_graph=True."""

from gradsan.fix.edits import intents
from gradsan.kinds.common.reuse.edits import drop_retain
from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.finding import Finding, Fix
from gradsan.model.graph import saved_bytes
from gradsan.model.words import quoted, size
from gradsan.report.pictures import gaps
from gradsan.source import naming, syntax
from gradsan.source.excerpts import event


def finding(call: Call, seen: Context) -> Finding:
    scene = seen.scene(named=False)
    kept_bytes = saved_bytes(scene.plan().runs)
    site = call.stack[0]
    names = _loss_names(call, seen)
    loss = quoted(names, "the loss")
    message = f"retain_graph=True keeps the graph of {loss}, and nothing uses it again"
    result = Finding("needless-retain", message, "warning", names, site)
    result.events = [event("retained", site, point=True)]
    result.why = (
        f"Each call keeps {size(kept_bytes)} of saved tensors in memory that backward would have"
        " freed."
    )
    result.figures = {"bytes": kept_bytes}
    result.picture = gaps.retained(scene, kept_bytes)
    summary = "Remove retain_graph=True."
    patches = intents.patches(drop_retain(call))
    result.fixes = [Fix("drop-retain", summary, "No gradient changes.", patches, changes="nothing")]
    return result


def _loss_names(call: Call, seen: Context) -> list[str]:
    """The call's first variable that has a graph: `loss` in `scaler.scale(loss).backward()`."""
    loss = naming.differentiated(call.stack)
    if loss is None:
        return []
    with_graph: set[str] = set()
    for variable in seen.holding_variables(thorough=False):
        with_graph.update(holder.identifier for holder in variable.holders)
    for read in syntax.variables(loss):
        if syntax.identifier(read) in with_graph:
            return [syntax.text(read)]
    return []

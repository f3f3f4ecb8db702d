"""The words, figures, picture and edit of a needless retain_graph=True."""

from gradsan.fix.edits import calls, intents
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
    names = _loss_names(call, seen)[:1]
    message = f"retain_graph=True keeps the graph of {quoted(names, 'the loss')}, and nothing uses it again"
    result = Finding(
        "needless-retain",
        message,
        "warning",
        names,
        site,
        events=[event("retained", site, point=True)],
    )
    result.why = f"Each call keeps {size(kept_bytes)} of saved tensors in memory that backward would have freed."
    result.figures = {"bytes": kept_bytes}
    result.picture = gaps.retained(scene, kept_bytes)
    patches = intents.patches([calls.drop_retain(calls.call_at(call.stack))])
    result.fixes = [
        Fix(
            "drop-retain",
            "Remove retain_graph=True.",
            "No gradient changes.",
            patches,
            changes="nothing",
        )
    ]
    return result


def _loss_names(call: Call, seen: Context) -> list[str]:
    """The variables of the call's line that hold a graph: `loss` in `scaler.scale(loss).backward()`."""
    loss = naming.differentiated(call.stack)
    if loss is None:
        return []
    attached = {
        holder.identifier
        for keeper in seen.holding_variables(thorough=False)
        for holder in keeper.holders
    }
    return [
        syntax.text(read) for read in syntax.variables(loss) if syntax.identifier(read) in attached
    ]

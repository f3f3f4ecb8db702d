"""The words and edits for a value that is used after its weights have changed."""

from gradsan.fix.edits import calls, contexts, intents
from gradsan.kinds.carried_state import explaining as carried_state
from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.computed_once import explaining as computed_once
from gradsan.kinds.stale_graph.deciding import Cause
from gradsan.model.events import Call
from gradsan.model.finding import Finding, Fix
from gradsan.model.words import quoted


def finding(cause: Cause, found: Reuse) -> Finding:
    reuse = NamedReuse(found)
    carried = cause is Cause.CARRIED
    values, names = reuse.values(carried=carried), reuse.aliases(carried=carried)
    message = (
        f"{quoted(names)} is used again after the weights that it was computed from have changed"
    )
    result = reuse.finding(
        "stale-graph", message, values, names, "retained" if reuse.earlier.retains else "ran"
    )
    result.severity = "warning"
    result.why = (
        "Nothing computes it again, so its value and its gradient are those of the old weights."
    )
    dropped = calls.drop_retain(calls.call_at(reuse.earlier.stack))
    rule = carried_state.fixes if carried else computed_once.recomputing
    result.fixes = rule(reuse, values, [dropped] if dropped else None)
    if dropped:
        result.fixes[0].summary += " Then remove retain_graph=True."
        result.fixes[0].patches += rule(reuse, values)[0].patches  # another value may still need it
    return _as_autocast_cache(result, reuse.scene.call) if cause is Cause.AUTOCAST_CACHE else result


def _as_autocast_cache(result: Finding, call: Call) -> Finding:
    result.names, result.message = (
        [],
        "autocast goes on using its copies of the weights after those have changed",
    )
    result.why = (
        "autocast casts each weight once and keeps the copy until its outermost block ends."
    )
    summary = "Enter autocast inside the loop, around the forward pass only."
    patches = intents.patches(contexts.enter_in_each_step(call.stack, "autocast"))
    effect = "Each step then computes with the current weights."
    result.fixes = [Fix("recompute", summary, effect, patches, changes="later-steps")]
    return result

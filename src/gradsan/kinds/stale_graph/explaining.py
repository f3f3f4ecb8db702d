"""The words and edits for a value that is used after its weights have changed."""

from gradsan.fix.edits import contexts, intents
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.carried_state import explaining as carried_state
from gradsan.kinds.common.reuse.deciding import Reuse
from gradsan.kinds.common.reuse.edits import drop_retain
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.computed_once import explaining as computed_once
from gradsan.kinds.stale_graph.deciding import Cause
from gradsan.model.events import Call
from gradsan.model.finding import Finding, Fix
from gradsan.model.words import quoted


def finding(cause: Cause, observed: Reuse) -> Finding:
    reuse = NamedReuse(observed)
    carried = cause is Cause.CARRIED
    values = reuse.values(carried=carried)
    names = reuse.aliases(carried=carried)
    message = (
        f"{quoted(names)} is used again after the weights that it was computed from have changed"
    )
    verb = "retained" if reuse.earlier.retains else "ran"
    result = reuse.finding("stale-graph", message, values, names, verb)
    result.severity = "warning"
    if cause is Cause.AUTOCAST_CACHE:
        _reword_for_autocast(result, reuse.scene.call)
        return result
    result.why = (
        "Nothing computes it again, so its value and its gradient are those of the old weights."
    )

    def fixes(also: Edits) -> list[Fix]:
        if carried:
            return carried_state.fixes(reuse, values, also)
        return [computed_once.recomputing(reuse, values, also)]

    without_retain = drop_retain(reuse.earlier)
    result.fixes = fixes(without_retain)
    if without_retain:
        result.fixes[0].summary += " Then remove retain_graph=True."
        result.fixes[0].patches += fixes([])[0].patches  # another value may still need the flag
    return result


def _reword_for_autocast(result: Finding, call: Call) -> None:
    result.names = []
    result.message = "autocast goes on using its copies of the weights after those have changed"
    result.why = (
        "autocast casts each weight once and keeps the copy until its outermost block ends."
    )
    summary = "Enter autocast inside the loop, around the forward pass only."
    effect = "Each step then computes with the current weights."
    patches = intents.patches(contexts.enter_in_each_step(call.stack, "autocast"))
    result.fixes = [Fix("recompute", summary, effect, patches, changes="later-steps")]

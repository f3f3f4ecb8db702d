"""Rewords the finding when the real fault is that retain_graph=True lets an old graph run again.

The flag is the usual answer to "Trying to backward through the graph a second time". It only puts
the error off until an optimizer's step has changed the weights that the old graph saved.
"""

from gradsan.kinds.carried_state import explaining as carried_state
from gradsan.kinds.common.reuse.edits import drop_retain
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.common.second_backward import deciding as second_backward
from gradsan.kinds.common.story import call_event
from gradsan.kinds.computed_once import explaining as computed_once
from gradsan.kinds.shared_graph import explaining as shared_graph
from gradsan.kinds.shared_graph.deciding import has_shared_trunk, second_may_train_both
from gradsan.model.finding import Finding
from gradsan.model.words import quoted
from gradsan.source.excerpts import event


def reword(result: Finding, reuse: NamedReuse) -> None:
    result.events.insert(1, call_event("retained", reuse.scene, reuse.earlier))
    cause = second_backward.cause(reuse.observed)
    if cause == "shared-graph":
        _reword_for_shared_graph(result, reuse)
        return
    carried = cause == "carried-state"
    values = reuse.values(carried=carried)
    names = reuse.aliases(carried=carried)
    if carried:
        problem = "carries the graph of one step into the next"
        result.fixes = carried_state.fixes(reuse, values, drop_retain(reuse.earlier))
    else:
        problem = "is computed once and used by every step"
        result.fixes = computed_once.fixes(reuse, values, drop_retain(reuse.earlier))
    for fix in result.fixes:
        fix.summary += " Then remove retain_graph=True."
    saved = quoted(result.names, "what it saved")
    result.message = f"{quoted(names)} {problem}, and {saved} has changed since"
    result.names = names + result.names
    result.events.insert(0, event("made", reuse.frontier[0].site, point=True))
    result.why = (
        f"retain_graph=True only turned one error into another. The cause is {cause}: an old graph"
        " runs again."
    )


def _reword_for_shared_graph(result: Finding, reuse: NamedReuse) -> None:
    names = reuse.aliases(carried=False)
    if has_shared_trunk(reuse.observed):
        # Each optimizer clears the trunk's gradients, so a moved step would follow the wrong loss.
        name = quoted(names, "the shared value")
        result.fixes = [shared_graph.recomputing(reuse, name, drop_retain(reuse.earlier))]
        return
    detaching = shared_graph.detaching(reuse, reuse.values(carried=False))
    if not detaching:
        return
    result.names = names + result.names
    first, *others = result.fixes
    if first.kind != "reorder" or not second_may_train_both(reuse.observed):
        result.fixes = detaching + result.fixes
        return
    # retain_graph=True asks for the second gradient to pass through the first network.
    first.summary = "Move this step below the second backward()."
    first.effect += " The step then follows both losses."
    first.changes = "updates"
    for fix in detaching:
        fix.rival = True
    result.fixes = [first, *detaching, *others]

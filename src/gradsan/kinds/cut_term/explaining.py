"""The words, picture and edits for a term that trains nothing."""

from gradsan.kinds.common import cuts, parameters
from gradsan.kinds.cut_term.deciding import Term
from gradsan.kinds.interface import Context
from gradsan.model.finding import Finding, Fix
from gradsan.model.picture import Picture
from gradsan.model.site import innermost
from gradsan.model.words import quoted
from gradsan.report.pictures import gaps
from gradsan.source import naming
from gradsan.source.excerpts import event


def picture(term: Term, seen: Context) -> Picture:
    scene = seen.scene(named=False)
    outcome = "sends nothing back past the cut"
    return gaps.at_cut(scene, term.cut, cuts.spelled(term.cut), outcome, fails=False)


def finding(term: Term, lost: frozenset[int], picture: Picture, seen: Context) -> Finding:
    cut = term.cut
    names = cuts.names(cut) or naming.assigned_names(term.added or (), loosely=True)
    if cut.reason == "gather":
        problem = f"{quoted(names, 'a tensor')} goes into the loss without its graph"
        part = "this side of the loss"
    elif term.added is None:
        problem = f"{quoted(names, 'a term')} is in the loss and trains nothing"
        part = "this loss"
    else:
        problem = f"{quoted(names, 'a term')} is added to the loss and trains nothing"
        part = "this term"
    result = Finding("cut-term", f"{problem}: {cuts.sentence(cut)}", names=names, picture=picture)
    result.origin = innermost(cut.stack)
    result.trigger = innermost(term.call.stack)
    result.evidence = "observed" if term.is_observed else "inferred"
    result.events = cuts.events(cut)
    if term.added and str(term.added[0]) != str(result.origin):
        result.events.append(event("added", term.added[0], term.call.step))
    result.events.append(event("ignored", result.trigger, term.call.step))
    layers = parameters.phrase(parameters.layer_names(lost, seen.places(set(lost))), lost)
    result.why = f"It counts in the printed loss, but {part} sends no gradient to {layers}."
    effect = "It then trains those weights, so results will change."
    patches = cuts.reconnections(cut)
    result.fixes = [Fix("reconnect", cuts.remedy(cut), effect, patches, changes="gradients")]
    result.avoid = (
        "requires_grad=True on the cut value: that makes a new leaf, and gradient stops there."
    )
    if term.added is not None and cut.reason != "gather":
        result.notes.append(
            "If it is only there to be logged, add it to the logged number and not to the loss."
        )
    return result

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
    return gaps.at_cut(
        scene, term.cut, cuts.spelled(term.cut), "sends nothing back past the cut", fails=False
    )


def finding(term: Term, lost: frozenset[int], picture: Picture, seen: Context) -> Finding:
    cut, call = term.cut, term.call
    names = cuts.names(cut) or naming.assigned_names(term.added or (), loosely=True)
    relation, part = ("in", "this loss") if term.added is None else ("added to", "this term")
    message = (
        f"{quoted(names, 'a term')} is {relation} the loss and trains nothing: {cuts.sentence(cut)}"
    )
    if cut.reason == "gather":
        part = "this side of the loss"
        message = f"{quoted(names, 'a tensor')} goes into the loss without its graph: {cuts.sentence(cut)}"
    result = Finding(
        "cut-term", message, names=names, origin=innermost(cut.stack), trigger=innermost(call.stack)
    )
    result.evidence = "observed" if term.is_observed else "inferred"
    result.picture = picture
    result.events = cuts.events(cut)
    if term.added and str(term.added[0]) != str(result.origin):
        result.events.append(event("added", term.added[0], call.step))
    result.events.append(event("ignored", result.trigger, call.step))
    layers = parameters.layer_names(lost, seen.places(set(lost)))
    result.why = f"It counts in the printed loss, but {part} sends no gradient to {parameters.phrase(layers, lost)}."
    effect = "It then trains those weights, so results will change."
    result.fixes = [
        Fix("reconnect", cuts.remedy(cut), effect, cuts.reconnections(cut), changes="gradients")
    ]
    result.avoid = (
        "requires_grad=True on the cut value: that makes a new leaf, and gradient stops there."
    )
    if term.added is not None and cut.reason != "gather":
        result.notes.append(
            "If it is only there to be logged, add it to the logged number and not to the loss."
        )
    return result

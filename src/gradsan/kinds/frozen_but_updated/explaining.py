"""The words and edits for a frozen weight that moves."""

import ast

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.common import parameters
from gradsan.kinds.frozen_but_updated.deciding import Drift
from gradsan.kinds.interface import Context
from gradsan.model.events import RequiresGrad, ZeroGrad
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import Site, innermost
from gradsan.source import files, syntax
from gradsan.source.excerpts import event


def finding(drift: Drift, seen: Context) -> Finding:
    history, step = seen.history, drift.update.site
    freezings = [
        one
        for one in history.traced(RequiresGrad)
        if one.identity in drift.leaves and not one.enabled
    ]
    clearings = [one for one in history.traced(ZeroGrad) if one.leaves & drift.leaves]
    frozen = innermost(freezings[-1].stack) if freezings else None
    cleared = innermost(clearings[-1].stack) if clearings else None
    names = parameters.layer_names(drift.leaves, seen.places(set(drift.leaves)))
    message = f"step() goes on changing {parameters.phrase(names, drift.leaves)}, which you froze"
    result = Finding(
        "frozen-but-updated", message, names=names, origin=frozen or step, trigger=step
    )
    if frozen:
        result.events.append(event("frozen", frozen))
    if cleared:
        result.events.append(event("cleared", cleared, remark="to zeros"))
    result.events.append(event("stepped", step, drift.update.step))
    result.why = "An optimizer skips only a weight whose .grad is None. Momentum and weight decay move all others."
    patches = intents.patches(_clear_to_none(cleared), _drop_when_freezing(frozen))
    summary = "Set .grad to None for the weights that you freeze."
    result.fixes = [
        Fix(
            "zero-grad",
            summary,
            "The optimizer then leaves them alone.",
            patches,
            changes="later-steps",
        )
    ]
    return result


def _clear_to_none(cleared: Site | None) -> Edits:
    call = files.node_at(cleared)
    return [
        intents.set_keyword(call, "set_to_none", "True")
        if syntax.keyword(call, "set_to_none")
        else None
    ]


def _drop_when_freezing(frozen: Site | None) -> Edits:
    node = files.node_at(frozen)
    match node and syntax.statement(node):
        case (
            ast.Assign(
                targets=[ast.Attribute(value=ast.Name(id=weight))], value=ast.Constant()
            ) as statement
        ):
            return [intents.insert_after(statement, f"{weight}.grad = None")]
    return [None]

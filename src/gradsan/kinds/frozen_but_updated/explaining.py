"""The words and edits for a frozen weight that moves."""

import ast

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.common import parameters
from gradsan.kinds.frozen_but_updated.deciding import Drift
from gradsan.kinds.interface import Context
from gradsan.model.events import RequiresGrad, ZeroGrad
from gradsan.model.finding import Finding, Fix
from gradsan.model.history import History
from gradsan.model.site import Site, innermost
from gradsan.source import files, syntax
from gradsan.source.excerpts import event


def finding(drift: Drift, seen: Context) -> Finding:
    step = drift.update.site
    frozen = _last_frozen(drift.leaves, seen.history)
    cleared = _last_cleared(drift.leaves, seen.history)
    names = parameters.layer_names(drift.leaves, seen.places(set(drift.leaves)))
    message = f"step() goes on changing {parameters.phrase(names, drift.leaves)}, which you froze"
    result = Finding("frozen-but-updated", message, "warning", names, frozen or step, step)
    if frozen:
        result.events.append(event("frozen", frozen))
    if cleared:
        result.events.append(event("cleared", cleared, remark="to zeros"))
    result.events.append(event("stepped", step, drift.update.step))
    result.why = (
        "An optimizer skips only a weight whose .grad is None. Momentum and weight decay move all"
        " others."
    )
    summary = "Set .grad to None for the weights that you freeze."
    effect = "The optimizer then leaves them alone."
    patches = intents.patches(_clear_to_none(cleared), _drop_when_freezing(frozen))
    result.fixes = [Fix("zero-grad", summary, effect, patches, changes="later-steps")]
    return result


def _last_frozen(leaves: frozenset[int], history: History) -> Site | None:
    for flag in reversed(history.traced(RequiresGrad)):
        if flag.identity in leaves and not flag.enabled:
            return innermost(flag.stack)
    return None


def _last_cleared(leaves: frozenset[int], history: History) -> Site | None:
    for zero_grad in reversed(history.traced(ZeroGrad)):
        if zero_grad.leaves & leaves:
            return innermost(zero_grad.stack)
    return None


def _clear_to_none(cleared: Site | None) -> Edits:
    call = files.node_at(cleared)
    if not syntax.keyword(call, "set_to_none"):
        return []
    return [intents.set_keyword(call, "set_to_none", "True")]


def _drop_when_freezing(frozen: Site | None) -> Edits:
    """Adds `weight.grad = None` after `weight.requires_grad = False`."""
    node = files.node_at(frozen)
    if node is None:
        return []
    statement = syntax.statement(node)
    match statement:
        case ast.Assign(targets=[ast.Attribute(value=ast.Name(id=weight))], value=ast.Constant()):
            return [intents.insert_after(statement, f"{weight}.grad = None")]
    return []

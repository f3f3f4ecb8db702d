"""The words and edits for two calls of one step that share a graph."""

from gradsan.fix.edits import calls, detach, intents, second_pass
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value
from gradsan.kinds.common.reuse import edits
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.common.reuse.variables import quoted_name
from gradsan.kinds.shared_graph import deciding
from gradsan.kinds.shared_graph.deciding import Situation
from gradsan.model.events import Call
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import Stack, innermost
from gradsan.model.words import quoted, size

_OVERWRITES = (
    "retain_graph=True: the step between the calls overwrites weights that the graph saved."
)
_MIXES = (
    "retain_graph=True: the gradient of one loss would be added to weights that the other is meant"
    " to train."
)
_TRAINS_NOTHING = (
    "retain_graph=True: the error would go, but a gradient in the loss would train nothing."
)
_AVOID = {
    Situation.REENTRANT_CHECKPOINT: (
        "retain_graph=True: it does not reach the backward pass that a checkpoint runs by itself."
    ),
    Situation.UPDATED_AFTER_GRAD: (
        "retain_graph=True: the update between the calls has changed what the graph was computed"
        " from."
    ),
    Situation.GRADIENT_IN_LOSS: _TRAINS_NOTHING,
    Situation.GRADIENT_MAY_GO_INTO_LOSS: _TRAINS_NOTHING,
    Situation.PEERS: _OVERWRITES,
    Situation.UNTRAINED_VALUE: _MIXES,
    Situation.FOREIGN_LOSS: _MIXES,
    Situation.COUNTED_TWICE: "retain_graph=True: the gradient of this loss would be added twice.",
    Situation.ADVERSARIES: "adding the losses: each optimizer would also follow the other's loss.",
    Situation.SHARED_TRUNK: _OVERWRITES,
    Situation.UPDATED_BETWEEN: _OVERWRITES,
}
_EACH_TRAINS_ITS_OWN = "Each loss then trains its own optimizer's weights."
_SAME_GRAPH_IS_NEEDED = (
    "retain_graph=True is right here: the second call needs the same graph, with the same weights."
)
_MUCH_MEMORY = 8 * 2**20


def finding(reuse: NamedReuse, saved: deciding.Saved) -> Finding:
    first = reuse.earlier.api
    second = reuse.scene.call.api
    values = reuse.values(carried=False)
    names = reuse.aliases(carried=False)
    both = f"two {first} calls" if first == second else f"{first} and {second}"
    message = f"{both} both go through the graph of {quoted(names)}"
    result = reuse.finding("shared-graph", message, values, names)
    situation = deciding.situation(reuse.observed)
    if situation is Situation.OTHER_CELL:
        _reword_for_notebook(reuse, result)
        return result
    result.why = (
        "The first call frees the tensors that the graph saved, and the second one needs them."
    )
    result.avoid = _AVOID.get(situation, "")
    result.fixes = _fixes(situation, reuse, values)
    for fix in result.fixes:
        if fix.kind == "retain":
            fix.effect += _hint_to_keep_less(reuse, values, saved)
    return result


def _fixes(situation: Situation, reuse: NamedReuse, values: list[Value]) -> list[Fix]:
    first = reuse.earlier
    second = reuse.scene.call
    name = quoted_name(values, "the shared value")
    match situation:
        case Situation.REENTRANT_CHECKPOINT:
            return [_non_reentrant(reuse)]
        case Situation.UPDATED_AFTER_GRAD:
            effect = "The second gradient is then that of the new values."
            return [Fix("recompute", f"Compute {name} again after the update.", effect)]
        case Situation.GRADIENT_IN_LOSS:
            return [_create_graph(first, "Take the gradient with create_graph=True.")]
        case Situation.GRADIENT_MAY_GO_INTO_LOSS:
            if_loss = "If a loss is built from these derivatives, take them with create_graph=True."
            if_not = "If they are only looked at, keep the graph in the first call."
            return [_create_graph(first, if_loss), _retain(first, if_not, effect="")]
        case Situation.GRADIENT_LOOKED_AT:
            summary = (
                "If the loss is meant to train through this gradient, take it with"
                " create_graph=True."
            )
            return [_retain(first), _create_graph(first, summary)]
        case Situation.PEERS:
            summary = (
                f"In each network's loss, detach the part of {name} that comes from the other"
                " networks."
            )
            return [Fix("detach", summary, _EACH_TRAINS_ITS_OWN)]
        case Situation.UNTRAINED_VALUE | Situation.FOREIGN_LOSS:
            return detaching(reuse, values)
        case Situation.COUNTED_TWICE:
            return [_remove_one_call(first, second)]
        case Situation.ADVERSARIES:
            summary = (
                f"Compute {name} once for each loss, from a detached input for the loss that must"
                " not train it."
            )
            return [Fix("detach", summary, _EACH_TRAINS_ITS_OWN)]
        case Situation.UPDATED_BETWEEN:
            summary = "Add the losses, call backward() once, and step the optimizers after it."
            return [_sum(first, second, summary), recomputing(reuse, name, also=[])]
        case Situation.SHARED_TRUNK:
            return [recomputing(reuse, name, also=[])]
        case Situation.JOINT_LOSSES:
            summary = "Add the losses and call backward() once."
            effect = (
                "retain_graph=True is right here too: same gradients, but the shared part runs"
                " twice."
            )
            return [_sum(first, second, summary), _retain(first, effect=effect)]
        case _:
            return [_retain(first)]


def _hint_to_keep_less(reuse: NamedReuse, values: list[Value], saved: deciding.Saved) -> str:
    needless = deciding.bytes_not_shared(reuse.observed, saved)
    if needless < _MUCH_MEMORY:
        return ""
    function = "backward" if reuse.earlier.accumulates else "grad"
    kept = ", ".join(value.name for value in values) or "..."
    return (
        f" It also keeps {size(needless)} that the second call does not need."
        f" gradsan.{function}(..., keep=[{kept}]) in its place would free that."
    )


def _reword_for_notebook(reuse: NamedReuse, result: Finding) -> None:
    first = reuse.earlier
    name = quoted(result.names)
    has_same_source = result.events[1].source == result.events[-1].source
    repeats_the_call = reuse.root_is_spent and has_same_source
    if first.stack == reuse.scene.call.stack or repeats_the_call:
        result.message = f"this cell ran before, and its {first.api} used up the graph of {name}"
    else:
        result.message = f"{first.api} in an earlier cell used up the graph of {name}"
    result.why = (
        "Running a cell again does not repeat the cells above it, so nothing has built the graph"
        " again."
    )
    rerun = f"Run the code that computes {name} again first, or move it into this cell."
    effect = "Each run then has a graph of its own. Gradients add up in .grad unless you zero them."
    retain = "To differentiate the very same forward pass twice, keep its graph in the first call."
    result.fixes = [Fix("recompute", rerun, effect), _retain(first, retain)]


def _retain(
    first: Call,
    summary: str = "Keep the graph in the first call.",
    effect: str = _SAME_GRAPH_IS_NEEDED,
) -> Fix:
    return Fix("retain", summary, effect, calls.retain(first.stack), changes="nothing")


def _create_graph(first: Call, summary: str) -> Fix:
    effect = (
        "The graph is kept, and the gradient gets a graph of its own, so the loss trains through"
        " it."
    )
    patches = calls.create_graph(first.stack)
    return Fix("create-graph", summary, effect, patches, changes="gradients")


def _sum(first: Call, second: Call, summary: str) -> Fix:
    effect = "The gradients are the sum that two calls would give, and the shared part runs once."
    patches = calls.sum_losses(first.stack, second.stack, is_scaled=first.is_scaled)
    return Fix("sum", summary, effect, patches, changes="nothing")


def _non_reentrant(reuse: NamedReuse) -> Fix:
    summary = "Pass use_reentrant=False to checkpoint()."
    effect = (
        "One pass then covers everything, and the gradients are those of the model without"
        " checkpoints."
    )
    lines = [stack for stack in list(reuse.scene.history.last_made) if stack]
    return Fix("non-reentrant", summary, effect, calls.non_reentrant(lines), changes="nothing")


def _remove_one_call(first: Call, second: Call) -> Fix:
    first_is_in_a_library = first.library and calls.call_at(first.stack) is None
    extra = second.stack if first_is_in_a_library else first.stack
    summary = f"Remove the backward() at {innermost(extra)}: the other call covers the same loss."
    effect = "The loss then adds its gradient once."
    return Fix("sum", summary, effect, calls.remove(extra), changes="one-loss")


def recomputing(reuse: NamedReuse, name: str, also: Edits) -> Fix:
    """Gives the second loss a forward pass of its own. The edits in `also` are made with it."""
    updates = reuse.scene.history.updates_since(reuse.earlier.index)
    step: Stack = ()
    if updates and updates[-1].site:
        step = (updates[-1].site,)
    shared = reuse.old_lines
    unshared = {node.stack for node in reuse.new_ops} - shared
    repeat = second_pass.after_update(
        reuse.earlier.stack, step, reuse.scene.call.stack, shared, unshared
    )
    summary = f"Compute {name} again for the second loss, after the update."
    effect = (
        "Each update then follows its own loss, at the current weights. It costs one more forward"
        " pass."
    )
    return Fix("recompute", summary, effect, intents.patches(repeat + also), changes="gradients")


def detaching(reuse: NamedReuse, values: list[Value]) -> list[Fix]:
    """Empty unless the optimizers show that a loss is not meant to train the shared part."""
    if deciding.is_untrained(reuse.observed):
        return [_detach_in_both_losses(reuse, values)]
    foreign = deciding.foreign_call(reuse.observed)
    if foreign is None:
        return []
    return [_detach_in_one_loss(reuse, values, foreign)]


def _detach_in_both_losses(reuse: NamedReuse, values: list[Value]) -> Fix:
    in_first = edits.detach_in_loss(values, reuse.users_for(reuse.earlier))
    in_second = edits.detach_in_loss(values, reuse.users_for(reuse.scene.call))
    patches = intents.patches(edits.detach_at_stores(values), in_first + in_second)
    summary = f"Use {quoted_name(values, 'the shared value')} as a constant in both losses."
    effect = "No optimizer holds what it comes from, so no gradient that is used is lost."
    return Fix("detach", summary, effect, patches, changes="one-loss")


def _detach_in_one_loss(reuse: NamedReuse, values: list[Value], foreign: Call) -> Fix:
    other = reuse.scene.call if foreign is reuse.earlier else reuse.earlier
    users = reuse.users_for(foreign)
    spared = reuse.users_for(other)
    detaches: Edits = []
    for value in values:
        detaches += [edit for edit in detach.in_loss(value, users, spared) if edit]
    name = quoted_name(values, "the shared value")
    summary = f"Detach {name} in the loss of the call at {innermost(foreign.stack)}."
    effect = (
        "That loss belongs to another optimizer. It then trains only its own weights, and the other"
        " loss is unchanged."
    )
    return Fix("detach", summary, effect, intents.patches(detaches), changes="one-loss")

"""The words and edits for two calls of one step that share a graph."""

from gradsan.fix.edits import calls, detach, intents, second_pass
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.shared_graph import deciding
from gradsan.kinds.shared_graph.deciding import Situation
from gradsan.model.events import Call
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import innermost
from gradsan.model.words import quoted, size

_OVERWRITES = (
    "retain_graph=True: the step between the calls overwrites weights that the graph saved."
)
_MIXES = "retain_graph=True: the gradient of one loss would be added to weights that the other is meant to train."
_TRAINS_NOTHING = (
    "retain_graph=True: the error would go, but a gradient in the loss would train nothing."
)
_AVOID = {
    Situation.REENTRANT_CHECKPOINT: (
        "retain_graph=True: it does not reach the backward pass that a checkpoint runs by itself."
    ),
    Situation.UPDATED_AFTER_GRAD: (
        "retain_graph=True: the update between the calls has changed what the graph was computed from."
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


_MUCH_MEMORY = 8 * 2**20


def finding(reuse: NamedReuse, saved: deciding.Saved) -> Finding:
    first, second = reuse.earlier, reuse.scene.call
    values, names = reuse.values(carried=False), reuse.aliases(carried=False)
    callers = (
        f"two {first.api} calls" if first.api == second.api else f"{first.api} and {second.api}"
    )
    result = reuse.finding(
        "shared-graph", f"{callers} both go through the graph of {quoted(names)}", values, names
    )
    result.why = (
        "The first call frees the tensors that the graph saved, and the second one needs them."
    )
    situation = deciding.situation(reuse.observed)
    if situation is Situation.OTHER_CELL:
        _explain_cells(reuse, result)
    else:
        result.fixes, result.avoid = _fixes(situation, reuse, values), _AVOID.get(situation, "")
        for fix in result.fixes:
            if fix.kind == "retain":
                fix.effect += _keeping_less(reuse, values, saved)
    return result


def _keeping_less(reuse: NamedReuse, values: list[Value], saved: deciding.Saved) -> str:
    needless = deciding.bytes_not_shared(reuse.observed, saved)
    if needless < _MUCH_MEMORY:
        return ""
    function = "backward" if reuse.earlier.accumulates else "grad"
    kept = ", ".join(value.name for value in values) or "..."
    return (
        f" It also keeps {size(needless)} that the second call does not need."
        f" gradsan.{function}(..., keep=[{kept}]) in its place would free that."
    )


def _explain_cells(reuse: NamedReuse, result: Finding) -> None:
    first, name = reuse.earlier, quoted(result.names)
    again = first.stack == reuse.scene.call.stack or (
        reuse.root_is_spent and result.events[1].source == result.events[-1].source
    )
    result.message = (
        f"this cell ran before, and its {first.api} used up the graph of {name}"
        if again
        else f"{first.api} in an earlier cell used up the graph of {name}"
    )
    result.why = "Running a cell again does not repeat the cells above it, so nothing has built the graph again."
    effect = "Each run then has a graph of its own. Gradients add up in .grad unless you zero them."
    summary = f"Run the code that computes {name} again first, or move it into this cell."
    result.fixes = [Fix("recompute", summary, effect), _retain(first)]
    result.fixes[
        1
    ].summary = (
        "To differentiate the very same forward pass twice, keep its graph in the first call."
    )


def _retain(first: Call) -> Fix:
    effect = "retain_graph=True is right here: the second call needs the same graph, with the same weights."
    return Fix(
        "retain",
        "Keep the graph in the first call.",
        effect,
        calls.retain(first.stack),
        changes="nothing",
    )


def _create_graph(first: Call) -> Fix:
    effect = "The graph is kept, and the gradient gets a graph of its own, so the loss trains through it."
    patches = calls.create_graph(first.stack)
    return Fix(
        "create-graph",
        "Take the gradient with create_graph=True.",
        effect,
        patches,
        changes="gradients",
    )


def _sum(first: Call, second: Call) -> Fix:
    effect = "The gradients are the sum that two calls would give, and the shared part runs once."
    patches = calls.sum_losses(first.stack, second.stack, is_scaled=first.is_scaled)
    return Fix(
        "sum", "Add the losses and call backward() once.", effect, patches, changes="nothing"
    )


def _fixes(situation: Situation, reuse: NamedReuse, values: list[Value]) -> list[Fix]:
    first, second = reuse.earlier, reuse.scene.call
    name = quoted([value.name for value in values], "the shared value")
    own_weights = "Each loss then trains its own optimizer's weights."
    match situation:
        case Situation.REENTRANT_CHECKPOINT:
            patches = calls.non_reentrant(
                [stack for stack in list(reuse.scene.history.last_made) if stack]
            )
            effect = "One pass then covers everything, and the gradients are those of the model without checkpoints."
            summary = "Pass use_reentrant=False to checkpoint()."
            return [Fix("non-reentrant", summary, effect, patches, changes="nothing")]
        case Situation.UPDATED_AFTER_GRAD:
            summary = f"Compute {name} again after the update."
            return [
                Fix("recompute", summary, "The second gradient is then that of the new values.")
            ]
        case Situation.GRADIENT_IN_LOSS:
            return [_create_graph(first)]
        case Situation.GRADIENT_MAY_GO_INTO_LOSS:
            create, retain = _create_graph(first), _retain(first)
            create.summary = (
                "If a loss is built from these derivatives, take them with create_graph=True."
            )
            retain.summary, retain.effect = (
                "If they are only looked at, keep the graph in the first call.",
                "",
            )
            return [create, retain]
        case Situation.GRADIENT_LOOKED_AT:
            create = _create_graph(first)
            create.summary = "If the loss is meant to train through this gradient, take it with create_graph=True."
            return [_retain(first), create]
        case Situation.PEERS:
            summary = f"In each network's loss, detach the part of {name} that comes from the other networks."
            return [Fix("detach", summary, own_weights)]
        case Situation.UNTRAINED_VALUE | Situation.FOREIGN_LOSS:
            return detaching(reuse, values)
        case Situation.COUNTED_TWICE:
            extra = second if first.library and calls.call_at(first.stack) is None else first
            summary = f"Remove the backward() at {innermost(extra.stack)}: the other call covers the same loss."
            effect = "The loss then adds its gradient once."
            return [Fix("sum", summary, effect, calls.remove(extra.stack), changes="one-loss")]
        case Situation.ADVERSARIES:
            summary = f"Compute {name} once for each loss, from a detached input for the loss that must not train it."
            return [Fix("detach", summary, own_weights)]
        case Situation.UPDATED_BETWEEN:
            summed = _sum(first, second)
            summed.summary = (
                "Add the losses, call backward() once, and step the optimizers after it."
            )
            return [summed, recomputing(reuse, name)]
        case Situation.SHARED_TRUNK:
            return [recomputing(reuse, name)]
        case Situation.JOINT_LOSSES:
            retain = _retain(first)
            retain.effect = "retain_graph=True is right here too: same gradients, but the shared part runs twice."
            return [_sum(first, second), retain]
        case _:
            return [_retain(first)]


def recomputing(reuse: NamedReuse, name: str, also: Edits | None = None) -> Fix:
    """`also` is edited along with it."""
    first, second = reuse.earlier, reuse.scene.call
    updates = reuse.scene.history.updates_since(first.index)
    stepped = (updates[-1].site,) if updates and updates[-1].site else ()
    nodes = [node for node in reuse.scene.graph.nodes if not node.leaf]
    shared = {node.stack for node in reuse.old_graph if not node.leaf}
    own = {node.stack for node in nodes} - shared
    edits = second_pass.after_update(first.stack, stepped, second.stack, shared, own)
    summary = f"Compute {name} again for the second loss, after the update."
    effect = "Each update then follows its own loss, at the current weights. It costs one more forward pass."
    return Fix(
        "recompute", summary, effect, intents.patches(edits + (also or [])), changes="gradients"
    )


def detaching(reuse: NamedReuse, values: list[Value]) -> list[Fix]:
    """Empty unless the optimizers show that one of the losses, or both, is not meant to train the shared part."""
    first, second = reuse.earlier, reuse.scene.call
    name = quoted([value.name for value in values], "the shared value")
    if deciding.is_untrained(reuse.observed):
        ways = [
            [
                edit
                for value in values
                for store in detach.stores_of(value)
                for edit in detach.in_store(store, value)
            ],
            [
                edit
                for call in (first, second)
                for v in values
                for edit in detach.in_loss(v, reuse.users_for(call))
            ],
        ]
        summary = f"Use {name} as a constant in both losses."
        effect = "No optimizer holds what it comes from, so no gradient that is used is lost."
        return [Fix("detach", summary, effect, intents.patches(*ways), changes="one-loss")]
    if (culprit := deciding.foreign_call(reuse.observed)) is None:
        return []
    users, spared = reuse.users_for(culprit), reuse.users_for(second if culprit is first else first)
    edits: Edits = [
        edit for value in values for edit in detach.in_loss(value, users, spared) if edit
    ]
    summary = f"Detach {name} in the loss of the call at {innermost(culprit.stack)}."
    effect = "That loss belongs to another optimizer. It then trains only its own weights, and the other loss is unchanged."
    return [Fix("detach", summary, effect, intents.patches(edits), changes="one-loss")]

"""The words and edits for a value that is made once and used by many steps."""

from gradsan.fix.edits import contexts, detach, intents, recompute
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.computed_once import deciding
from gradsan.kinds.computed_once.deciding import Role
from gradsan.model.finding import Finding, Fix
from gradsan.model.words import count, quoted


def finding(reuse: NamedReuse) -> Finding:
    values, names = reuse.values(carried=False), reuse.aliases(carried=False)
    message = f"{quoted(names)} is computed once, but every step sends gradient through its graph"
    if reuse.observed.is_left_over:
        message = f"{quoted(names)} is left over from an earlier loop, which has used up its graph"
    result = reuse.finding("computed-once", message, values, names)
    result.why = (
        "backward() frees the graph that it goes through, and nothing builds this part again."
    )
    result.fixes = fixes(reuse, values)
    if result.fixes[0].kind == "recompute":
        result.avoid = (
            "retain_graph=True or detach(): the value would stay what the old weights made it."
        )
    else:
        result.avoid = "retain_graph=True: every step would spend time and memory on gradients that are not wanted."
    return result


def recomputing(reuse: NamedReuse, values: list[Value], also: Edits | None = None) -> list[Fix]:
    name, call = quoted([value.name for value in values], "the value"), reuse.scene.call
    node, user = reuse.crossings[0]
    made, used = (
        [value.made for value in values] or [node.stack],
        user.stack if user else call.stack,
    )
    ways = recompute.candidates(
        made, used, call.stack, {old.stack for old in reuse.old_graph if not old.leaf}
    )
    effect = "It then follows the weights, and gradient reaches them through it in every step."
    if tensors := len(deciding.trained_only_through_it(reuse.observed)):
        effect = (
            f"It is the only way by which this loss trains {count(tensors, 'tensor')}. " + effect
        )
    patches = intents.patches(*(way + (also or []) for way in ways))
    return [
        Fix("recompute", f"Compute {name} in every step.", effect, patches, changes="later-steps")
    ]


def fixes(reuse: NamedReuse, values: list[Value], also: Edits | None = None) -> list[Fix]:
    """`also` is edited along with each."""
    name, call = quoted([value.name for value in values], "the value"), reuse.scene.call
    trained, (again,) = deciding.trained_sources(reuse.observed), recomputing(reuse, values, also)

    ahead = [edit for value in values for edit in detach.before_loop(value)]
    stored = [
        edit
        for value in values
        for store in detach.stores_of(value)
        for edit in detach.in_store(store, value)
    ]
    in_loss = [edit for value in values for edit in detach.in_loss(value, reuse.users_for(call))]
    made = [edit for value in values for edit in detach.where_made(value)]
    ways = [ahead, in_loss] if reuse.observed.is_left_over else [stored, made, ahead, in_loss]
    patches = intents.patches(*(way + (also or []) for way in ways if way))
    effect = "No gradient then flows into what made it" + (
        ", which is not being trained." if not trained else "."
    )
    constant = Fix("detach", f"Use {name} as a constant.", effect, patches, changes="one-loss")

    constants = [constant]
    if collecting := intents.patches(_without_grad(reuse) + (also or [])):
        summary = f"Run the loop that collects {name} under torch.no_grad()."
        constants.insert(
            0,
            Fix(
                "detach",
                summary,
                f"{effect} No graph of it is kept.",
                collecting,
                changes="one-loss",
            ),
        )

    role = deciding.role(reuse.observed)
    if role is Role.CONSTANT:
        return constants
    if role is Role.LIKELY_CONSTANT:
        again.summary = f"If {name} is meant to follow the weights, compute it in every step."
        again.rival = True
        return [*constants, again]
    return [again]


def _without_grad(reuse: NamedReuse) -> Edits:
    """A detach() further on would leave the graph in the buffers that a rollout fills."""
    graph, old = reuse.scene.graph, set(reuse.old_graph)
    forward = {node.stack for node in old if any(operand.leaf for operand in graph.inputs_of(node))}
    training = {node.stack for node in graph.nodes if node not in old and not node.leaf}
    return contexts.round_rollout(
        sorted(forward, key=str), {*training, reuse.earlier.stack, reuse.scene.call.stack}
    )

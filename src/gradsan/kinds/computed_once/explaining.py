"""The words and edits for a value that is made once and used by many steps."""

from gradsan.fix.edits import contexts, detach, intents, recompute
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value
from gradsan.kinds.common.reuse.edits import detach_at_stores, detach_in_loss
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.common.reuse.variables import quoted_name
from gradsan.kinds.computed_once import deciding
from gradsan.kinds.computed_once.deciding import Role
from gradsan.model.finding import Finding, Fix
from gradsan.model.words import count, quoted


def finding(reuse: NamedReuse) -> Finding:
    values = reuse.values(carried=False)
    names = reuse.aliases(carried=False)
    if reuse.observed.is_left_over:
        problem = "is left over from an earlier loop, which has used up its graph"
    else:
        problem = "is computed once, but every step sends gradient through its graph"
    result = reuse.finding("computed-once", f"{quoted(names)} {problem}", values, names)
    result.why = (
        "backward() frees the graph that it goes through, and nothing builds this part again."
    )
    result.fixes = fixes(reuse, values, also=[])
    if result.fixes[0].kind == "recompute":
        result.avoid = (
            "retain_graph=True or detach(): the value would stay what the old weights made it."
        )
    else:
        result.avoid = (
            "retain_graph=True: every step would spend time and memory on gradients that are not"
            " wanted."
        )
    return result


def fixes(reuse: NamedReuse, values: list[Value], also: Edits) -> list[Fix]:
    """The edits in `also` are made along with each fix."""
    role = deciding.role(reuse.observed)
    if role is Role.TRAINED:
        return [recomputing(reuse, values, also)]
    as_constant = _as_constant(reuse, values, also)
    if role is Role.CONSTANT:
        return as_constant
    rival = recomputing(reuse, values, also)
    name = quoted_name(values, "the value")
    rival.summary = f"If {name} is meant to follow the weights, compute it in every step."
    rival.rival = True
    return [*as_constant, rival]


def recomputing(reuse: NamedReuse, values: list[Value], also: Edits) -> Fix:
    backward = reuse.scene.call.stack
    node, user = reuse.crossings[0]
    made = [value.made for value in values] or [node.stack]
    used = user.stack if user else backward
    candidates = recompute.candidates(made, used, backward, reuse.old_lines)
    alternatives = [edits + also for edits in candidates]
    summary = f"Compute {quoted_name(values, 'the value')} in every step."
    effect = "It then follows the weights, and gradient reaches them through it in every step."
    dependants = deciding.trained_only_through_it(reuse.observed)
    if dependants:
        tensors = count(len(dependants), "tensor")
        effect = f"It is the only way by which this loss trains {tensors}. {effect}"
    return Fix("recompute", summary, effect, intents.patches(*alternatives), changes="later-steps")


def _as_constant(reuse: NamedReuse, values: list[Value], also: Edits) -> list[Fix]:
    name = quoted_name(values, "the value")
    if deciding.trained_sources(reuse.observed):
        effect = "No gradient then flows into what made it."
    else:
        effect = "No gradient then flows into what made it, which is not being trained."
    alternatives = [edits + also for edits in _places_to_detach(reuse, values) if edits]
    patches = intents.patches(*alternatives)
    detaching = Fix("detach", f"Use {name} as a constant.", effect, patches, changes="one-loss")

    patches = intents.patches(_collect_without_grad(reuse) + also)
    if not patches:
        return [detaching]
    summary = f"Run the loop that collects {name} under torch.no_grad()."
    effect += " No graph of it is kept."
    return [Fix("detach", summary, effect, patches, changes="one-loss"), detaching]


def _places_to_detach(reuse: NamedReuse, values: list[Value]) -> list[Edits]:
    before_loop: Edits = []
    where_made: Edits = []
    for value in values:
        before_loop += detach.before_loop(value)
        where_made += detach.where_made(value)
    in_loss = detach_in_loss(values, reuse.users_for(reuse.scene.call))
    if reuse.observed.is_left_over:  # the earlier loop still needs the value's graph
        return [before_loop, in_loss]
    return [detach_at_stores(values), where_made, before_loop, in_loss]


def _collect_without_grad(reuse: NamedReuse) -> Edits:
    """Puts a rollout under no_grad. A later detach() would leave the graph in its buffers."""
    rollout_lines = set()
    for node in reuse.old_graph:
        if any(operand.leaf for operand in reuse.scene.graph.inputs_of(node)):
            rollout_lines.add(node.stack)
    training_lines = {node.stack for node in reuse.new_ops}
    training_lines |= {reuse.earlier.stack, reuse.scene.call.stack}
    return contexts.no_grad_around_rollout(sorted(rollout_lines, key=str), training_lines)

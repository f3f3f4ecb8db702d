"""shared-graph: two backward() or grad() calls of one step share nodes.

The first call frees everything it goes through, including the part that the second one needs.

The mistake:

    trunk, x = nn.Linear(2, 2), torch.randn(4, 2)
    features = trunk(x).tanh()
    features[:, 0].mean().backward()
    features[:, 1].mean().backward()

The fix depends on what each call is for. Where both train the shared part, add the losses:

    trunk, x = nn.Linear(2, 2), torch.randn(4, 2)
    features = trunk(x).tanh()
    (features[:, 0].mean() + features[:, 1].mean()).backward()

- detach: one loss should not train the shared part, as a discriminator's must not train the generator.
- retain: the gradients are needed one at a time. This is what retain_graph=True is for.
- create-graph: the first call is grad(), and its result is part of the loss. With retain_graph=True
  the program would run, and that part would train nothing.
- non-reentrant: a reentrant checkpoint runs a backward pass of its own into a value from outside.

Not reported, because reshaping and adding save nothing that could be freed:

    weight = nn.Parameter(torch.ones(4))
    square = weight.reshape(2, 2) + 1
    square[0].sum().backward()
    square[1].sum().backward()
"""

import ast

from gradsan.edits import calls, detach, text
from gradsan.edits.detach import Value
from gradsan.model.finding import Finding, Fix
from gradsan.model.history import Call
from gradsan.model.site import innermost
from gradsan.model.words import quoted
from gradsan.rules import gradient_use
from gradsan.rules.reuse import Reuse
from gradsan.source import order, syntax


def finding(reuse: Reuse) -> Finding:
    first, second = reuse.earlier, reuse.scene.call
    values, names = reuse.values(carried=False), reuse.aliases(carried=False)
    callers = f"two {first.api} calls" if first.api == second.api else f"{first.api} and {second.api}"
    result = reuse.finding("shared-graph", f"{callers} both go through the graph of {quoted(names)}", values, names)
    result.why = "The first call frees the tensors that the graph saved, and the second one needs them."
    if second.cell is not None and second.cell != first.cell:
        _explain_cells(reuse, result)
    else:
        result.fixes, result.avoid = fixes(reuse, values)
    return result


def _explain_cells(reuse: Reuse, result: Finding) -> None:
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
    result.fixes[1].summary = "To differentiate the very same forward pass twice, keep its graph in the first call."


def _retain(first: Call) -> Fix:
    effect = "retain_graph=True is right here: the second call needs the same graph, with the same weights."
    return Fix("retain", "Keep the graph in the first call.", effect, calls.retain(first.stack))


def fixes(reuse: Reuse, values: list[Value]) -> tuple[list[Fix], str]:
    """The fixes, and what to avoid."""
    first, second, graph = reuse.earlier, reuse.scene.call, reuse.scene.graph
    if first.nested or second.nested:
        stacks = [stack for stack in reuse.scene.history.last_made if stack]
        effect = "One pass then covers everything, and the gradients are those of the model without checkpoints."
        fix = Fix("non-reentrant", "Pass use_reentrant=False to checkpoint().", effect, calls.non_reentrant(stacks))
        return [fix], "retain_graph=True: it does not reach the backward pass that a checkpoint runs by itself."
    if not first.accumulates:
        return _after_grad(reuse)
    if first.stack == second.stack and trains_peers(reuse):
        name = quoted([value.name for value in values], "the shared value")
        summary = f"In each network's loss, detach the part of {name} that comes from the other networks."
        avoid = "retain_graph=True: the step between the calls overwrites weights that the graph saved."
        return [Fix("detach", summary, "Each loss then trains its own optimizer's weights.")], avoid
    if cut := detach_one_loss(reuse, values):
        return [
            cut
        ], "retain_graph=True: the gradient of one loss would be added to weights that the other is meant to train."

    top = graph.below(graph.root_nodes, gradient_use.is_linear)
    counted_twice = any(node.sequence == first.top_sequence for node in top) and second.accumulates
    if counted_twice and (
        second.library or first.library or first.stack[1:] != second.stack[1:] or not reuse.root_is_spent
    ):
        extra = second if first.library and calls.call_at(first.stack) is None else first
        summary = f"Remove the backward() at {innermost(extra.stack)}: the other call covers the same loss."
        fix = Fix("sum", summary, "The loss then adds its gradient once.", calls.remove(extra.stack))
        return [fix], "retain_graph=True: the gradient of this loss would be added twice."

    effect = "The gradients are the sum that two calls would give, and the shared part runs once."
    summed = Fix("sum", "Add the losses and call backward() once.", effect, calls.sum_losses(first.stack, second.stack))
    stepped = {update.optimizer for update in reuse.scene.history.updates_since(first.index)}
    if any(leaf.optimizers & stepped for leaf in reuse.sources):
        if _discards_gradients(reuse, stepped):
            name = quoted([value.name for value in values], "the shared value")
            summary = f"Compute {name} once for each loss, from a detached input for the loss that must not train it."
            effect = "Each loss then trains its own optimizer's weights."
            return [
                Fix("detach", summary, effect)
            ], "adding the losses: each optimizer would also follow the other's loss."
        summed.summary = "Add the losses, call backward() once, and step the optimizers after it."
        return [summed], "retain_graph=True: the step between the calls overwrites weights that the graph saved."
    a, b = calls.call_at(first.stack), calls.call_at(second.stack)
    apart = (
        reuse.root_is_spent
        or not second.accumulates
        or (a and b and calls.touches_gradients(calls.between(a, b) or []))
    )
    rows = a is b and all(root.op == "Select" for root in graph.root_nodes)
    if apart or rows or (a and b and not summed.patches and (a is b or a.args or b.args)):
        return [_retain(first)], ""
    retained = _retain(first)
    retained.effect = "retain_graph=True is right here too: same gradients, but the shared part runs twice."
    return [summed, retained], ""


def trains_peers(reuse: Reuse) -> bool:
    """Whether the loop around the call steps another optimizer in each round, each on a part of the shared value."""
    loop = next(iter(order.loops_of(reuse.scene.call.stack)), None)
    if not isinstance(loop, ast.For) or any(loop in order.loops_of(node.stack) for node in reuse.frontier):
        return False
    steps = [node.func for node in ast.walk(loop) if isinstance(node, ast.Call) and syntax.calls(node, "step")]
    varies = _names_in(loop.target) & {name for step in steps for name in _names_in(step)}
    return bool(varies) and len({leaf.optimizers for leaf in reuse.sources if leaf.optimizers}) > 1


def _names_in(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}


def _discards_gradients(reuse: Reuse, stepped: set[int]) -> bool:
    """Whether the first loss reaches weights that are cleared, and not stepped, before the second: adversaries."""
    first, second = calls.call_at(reuse.earlier.stack), calls.call_at(reuse.scene.call.stack)
    middle = calls.between(first, second) if first and second else None
    clears = any(syntax.calls(node, "zero_grad") for item in middle or () for node in ast.walk(item))
    return clears and any(leaf.optimizers and not leaf.optimizers & stepped for leaf in reuse.sources)


def _after_grad(reuse: Reuse) -> tuple[list[Fix], str]:
    first, scene = reuse.earlier, reuse.scene
    effect = "The graph is kept, and the gradient gets a graph of its own, so the loss trains through it."
    create = Fix("create-graph", "Take the gradient with create_graph=True.", effect, calls.create_graph(first.stack))
    sums = [node.stack for node in gradient_use.sums_with_constants(scene.graph)]
    if gradient_use.as_term(reuse.tracer, sums, first) or gradient_use.into_loss(reuse.tracer, scene.call, first):
        return (
            [create],
            "retain_graph=True: the error would go, but the gradient in the loss would train nothing.",
        )
    create.summary = "If the loss is meant to train through this gradient, take it with create_graph=True."
    return [_retain(first), create], ""


def detach_one_loss(reuse: Reuse, values: list[Value]) -> Fix | None:
    """Where the optimizers show that one of the losses, or both, is not meant to train the shared part."""
    first, second, history = reuse.earlier, reuse.scene.call, reuse.scene.history
    shared = {leaf.identity for leaf in reuse.sources}
    owners = {number for leaf in reuse.sources for number in leaf.optimizers}
    stepped = {update.optimizer for update in history.updates_since(first.index)}
    of_first = {number for leaf in history.leaves_of(first) - shared for number in reuse.scene.owners.get(leaf, ())}
    of_second = {number for leaf in reuse.other_leaves if leaf.identity not in shared for number in leaf.optimizers}
    name = quoted([value.name for value in values], "the shared value")

    if not owners and of_first and of_second and not any(leaf.moved for leaf in reuse.sources):
        ways = [
            [edit for value in values for store in detach.stores_of(value) for edit in detach.in_store(store, value)],
            [edit for call in (first, second) for v in values for edit in detach.in_loss(v, call.stack, reuse.tracer)],
        ]
        effect = "No optimizer holds what it comes from, so no gradient that is used is lost."
        return Fix("detach", f"Use {name} as a constant in both losses.", effect, text.patches(*ways))
    if not owners:
        return None
    first_is_foreign = bool(of_first) and not of_first & owners
    second_is_foreign = bool(of_second) and not of_second & owners
    if stepped & owners:
        culprit = second if second_is_foreign else None
    elif stepped and first_is_foreign and (of_first & of_second or not second_is_foreign):
        culprit = first
    elif first_is_foreign != second_is_foreign and not stepped:
        culprit = first if first_is_foreign else second
    else:
        culprit = first if first_is_foreign and of_first == of_second and _shares_leaves(reuse) else None
    if culprit is None:
        return None
    spared = (second if culprit is first else first).stack
    edits = [edit for value in values for edit in detach.in_loss(value, culprit.stack, reuse.tracer, spared) if edit]
    summary = f"Detach {name} in the loss of the call at {innermost(culprit.stack)}."
    effect = (
        "That loss belongs to another optimizer. It then trains only its own weights, and the other loss is unchanged."
    )
    return Fix("detach", summary, effect, text.patches(edits))


def _shares_leaves(reuse: Reuse) -> bool:
    """Whether both losses pass through one more network, as both of a GAN's do through the discriminator."""
    others = {leaf.identity for leaf in reuse.other_leaves} - {leaf.identity for leaf in reuse.sources}
    return bool(others & reuse.scene.history.leaves_of(reuse.earlier))

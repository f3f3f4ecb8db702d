"""constant-gradient: a gradient taken without create_graph is a term of a loss, and trains nothing.

grad() and .grad give plain numbers unless create_graph=True is passed. A penalty built from them
shows in the printed loss, but to backward() it is a constant. retain_graph=True does not change that.

The mistake:

    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(8, 2, requires_grad=True)
    score = net(x).sum()
    (slope,) = torch.autograd.grad(score, x, retain_graph=True)
    (score + slope.pow(2).sum()).backward()

The fix gives the gradient a graph of its own:

    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(8, 2, requires_grad=True)
    score = net(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (score + slope.pow(2).sum()).backward()

Not reported, because the gradient only makes new data, as in adversarial training:

    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(8, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(net(x).sum(), x)
    (net(x).sum() + net(x + 0.1 * slope).sum()).backward()
"""

import ast

from gradsan.edits import calls
from gradsan.model.finding import Finding, Fix
from gradsan.model.history import Call
from gradsan.model.scene import Scene
from gradsan.model.site import innermost
from gradsan.model.words import quoted
from gradsan.rules import gradient_use
from gradsan.rules.reuse import call_event, tracer_for
from gradsan.source import naming, order, syntax
from gradsan.source.excerpts import event


def findings(scene: Scene, producers: list[Call]) -> list[Finding]:
    """`producers` are the earlier calls that took a gradient without create_graph, latest first."""
    tracer = tracer_for(scene)
    sums = [node.stack for node in gradient_use.sums_with_constants(scene.graph)]
    trained = set(scene.owners)
    found: dict[ast.AST, Finding] = {}
    for producer in producers:
        if order.loops_of(scene.call.stack) and not order.shared_loops(producer.stack, scene.call.stack):
            continue  # taken once, ahead of the loop: a target
        if producer.depends is not None and trained and not producer.depends & trained:
            continue  # a teacher's gradient: with a graph it would train nothing either
        way = gradient_use.as_term(tracer, sums, producer)
        if way is None and _is_odd_one_out(scene, producer):
            way = gradient_use.into_loss(tracer, scene.call, producer)
        if way and way.node not in found:
            found[way.node] = _finding(scene, producer, way.trail())
    return list(found.values())


def _is_odd_one_out(scene: Scene, producer: Call) -> bool:
    """Whether other derivatives by the same coordinates have a graph, as in the residual of a differential equation."""
    weights = {n.leaf.identity for n in scene.graph.nodes if n.leaf and (n.leaf.is_parameter or n.leaf.optimizers)}
    if not producer.inputs or producer.inputs & weights:
        return False
    return any(call.creates and call.step == producer.step and call.inputs for call in scene.history.calls)


def _finding(scene: Scene, producer: Call, trail: list[ast.expr]) -> Finding:
    read = trail[0] if isinstance(trail[0], ast.Attribute) else None
    names = naming.assigned_names((syntax.site_of(read),) if read else producer.stack, loosely=not read)
    names += [syntax.text(read)] if read else []
    names += [node.id for node in trail if isinstance(node, ast.Name)]
    names = list(dict.fromkeys(names))[:5]
    message = f"{quoted(names, 'a gradient')} is part of the loss, but has no graph and so trains nothing"
    origin = innermost(producer.stack)
    result = Finding("constant-gradient", message, "warning", names, origin, innermost(scene.call.stack))
    result.events = [
        event("taken", origin, producer.step, point=True),
        event("added", syntax.site_of(trail[-1]), scene.call.step),
        call_event("ignored", scene),
    ]
    result.why = "Without create_graph=True a gradient is plain numbers. It shows in the loss, and moves no weight."
    effect = "The term then trains the weights, so results will change. It costs a second-order backward pass."
    if read:
        summary = "Take the gradient with torch.autograd.grad(..., create_graph=True) instead of reading .grad."
        result.fixes = [Fix("create-graph", summary, effect, calls.gradient_as_value(producer.stack, read))]
    else:
        summary = "Take the gradient with create_graph=True."
        result.fixes = [Fix("create-graph", summary, effect, calls.create_graph(producer.stack))]
    result.avoid = "retain_graph=True: it keeps the old graph, and gives the gradient none."
    return result

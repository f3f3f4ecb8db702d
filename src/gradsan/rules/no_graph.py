"""no-graph: the loss has no graph, or a tensor whose gradient is asked for is not in it.

A graph is recorded only while tensors go through differentiable torch ops with grad mode on. It is
cut by item(), numpy(), torch.tensor(), .data, detach(), argmax() and no_grad, among others.

The mistake:

    layer = nn.Linear(2, 1)
    errors = [layer(x).pow(2).item() for x in torch.randn(3, 2)]
    torch.tensor(errors).mean().backward()

The fix keeps tensors all the way from the weights to the loss:

    layer = nn.Linear(2, 1)
    errors = [layer(x).pow(2) for x in torch.randn(3, 2)]
    torch.stack(errors).mean().backward()

requires_grad_() on the loss silences the error and trains nothing. For grad(output, input), the
input must be the very tensor that the output was computed from: a slice taken afterwards is not.

Not reported, because the cut is beside the loss:

    layer = nn.Linear(2, 1)
    loss = layer(torch.randn(3, 2)).pow(2).mean()
    shown = loss.item()
    loss.backward()
"""

import ast
import re
from dataclasses import dataclass

from gradsan.edits import calls
from gradsan.model.finding import Finding, Fix
from gradsan.model.holder import Holder
from gradsan.model.scene import Scene
from gradsan.model.site import Stack, innermost
from gradsan.model.words import quoted
from gradsan.rules import gradient_use
from gradsan.rules.reuse import call_event
from gradsan.source import cuts, files, flow, naming, syntax
from gradsan.source.cuts import Cut
from gradsan.source.excerpts import event
from gradsan.source.flow import Flow, Tracer

_CONSTANT_BY_DESIGN = re.compile(r"target|label|teacher|reward|advantage|baseline|return|mask|old_|pseudo|action")
_EFFECT = "Gradient then flows from the loss back to the weights."


@dataclass
class Input:
    """A tensor whose gradient was asked for in vain."""

    holders: list[Holder]
    made: Stack
    requires_grad: bool


def _finding(scene: Scene, message: str, names: list[str], label: str, where: ast.AST | None, remedy: str) -> Finding:
    origin = syntax.site_of(where) if where else None
    result = Finding("no-graph", message, "error", names, origin, innermost(scene.call.stack))
    result.events = [*([event(label, origin, point=True)] if origin else []), call_event("failed", scene)]
    result.fixes = [Fix("reconnect", remedy, _EFFECT)]
    result.why = "backward() and grad() follow the graph that the forward pass recorded, and it does not lead there."
    return result


def _tracer(scene: Scene) -> Tracer:
    """Knows what made nodes in this step: an earlier one may have had a graph where this one has none."""
    history, call = scene.history, scene.call
    start = max((other.index for other in history.calls if other.step < call.step), default=-1)
    recent = [stack for stack, born in history.last_made.items() if born > start]
    return Tracer(recent, {*history.last_made, call.stack, *(other.stack for other in history.calls)})


def _outputs(scene: Scene) -> list[Flow]:
    output = naming.differentiated(scene.call.stack)
    return flow.starts_at(scene.call.stack, [output]) if output else list(gradient_use.losses(scene.call))


def _from_cut(scene: Scene, cut: Cut, lost: str) -> Finding:
    names = cut.names
    result = _finding(scene, f"{lost}: {cut.spelled} {cut.what_it_does}", names, "cut", cut.node, cut.remedy)
    if cut.switch:
        result.events.insert(0, event("grad off", syntax.site_of(cut.switch)))
    if cut.reason == "grad":
        result.fixes[0].patches = calls.create_graph(cut.stack)
    return result


def without_graph(scene: Scene, *, grad_mode: bool, all_frozen: bool, newly_frozen: bool) -> Finding:
    """`newly_frozen`: all parameters of one optimizer got gradients before, and no longer require grad."""
    tracer, outputs = _tracer(scene), _outputs(scene)
    names = [syntax.text(start.node) for start in outputs if isinstance(start.node, ast.Name | ast.Attribute)]
    lost = f"{quoted(names, 'the loss')} has no graph"
    if not grad_mode:
        result = _mode_is_off(scene, lost, names)
    elif not newly_frozen and (cut := _cut_that_matters(tracer, outputs, only_graphs=all_frozen)):
        result = _from_cut(scene, cut, lost)
        result.names += [name for name in names if name not in result.names]
    elif freezing := _freezing():
        remedy = "Leave requires_grad on for what this loss is to train, or turn it on again first."
        result = _finding(scene, f"{lost}: nothing that it comes from requires grad", names, "frozen", freezing, remedy)
    else:
        remedy = "Check that the loss is computed from the model's output, and that its weights require grad."
        result = _finding(
            scene, f"{lost}: no tensor that requires grad was seen to go into it", names, "", None, remedy
        )
    result.avoid = "requires_grad_() on the loss: the error would go, and no weight would be trained."
    return result


def _mode_is_off(scene: Scene, lost: str, names: list[str]) -> Finding:
    around = next(filter(None, map(cuts.switch_around, syntax.nodes_at(scene.call.stack))), None)
    loose = [
        node.value
        for node in files.mentioning("grad")
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        if syntax.calls(node.value, "set_grad_enabled", "__enter__") and _switches_off(node.value)
    ]
    loose += [  # a generator that is suspended inside the block leaves the mode off
        switch
        for node in files.mentioning("yield")
        if isinstance(node, ast.Yield) and isinstance(switch := cuts.switch_around(node), ast.Call)
        if isinstance(syntax.parent(switch), ast.withitem)
    ]
    if around or not loose:
        made = (found.node for found in Tracer(()).trace(_outputs(scene)) if isinstance(found.node, ast.Call))
        around = around or next(made, None)  # a library has switched it off
        remedy = "Move the forward pass and this call out of no_grad, or wrap them in `with torch.enable_grad():`."
        return _finding(scene, f"{lost}: it is computed with grad mode off", names, "grad off", around, remedy)
    remedy = "Switch it off only for the code that needs that, in a `with torch.no_grad():` block."
    return _finding(scene, f"{lost}: grad mode was switched off and left so", names, "grad off", loose[0], remedy)


def _switches_off(call: ast.Call) -> bool:
    return cuts.turns_grad_off(call) or (isinstance(call.func, ast.Attribute) and cuts.turns_grad_off(call.func.value))


def _cut_that_matters(tracer: Tracer, outputs: list[Flow], *, only_graphs: bool) -> Cut | None:
    """Of the cuts on the way to the loss, the one on its prediction's side that a graph goes into."""
    ranked: list[tuple[float, Cut]] = []
    for found in tracer.trace(outputs, lambda found: not tracer.has_graph(found)):
        own = cuts.cut_at(found, tracer)
        hides_a_model = own is not None and own.reason in cuts.HIDING and not only_graphs
        is_weight = isinstance(found.node, ast.Call) and _makes_a_leaf(found.node) and not only_graphs
        if not (tracer.has_graph(found) or hides_a_model or is_weight):
            continue
        cut = own if own and (hides_a_model or tracer.has_graph(found)) else cuts.first_cut(found.into, tracer)
        if cut:
            trail = " ".join(map(syntax.identifier, found.trail())).lower()
            doubt = found.detours + 2 * bool(_CONSTANT_BY_DESIGN.search(trail)) + is_weight
            is_op = cut.reason == "mode" and not (isinstance(cut.node, ast.Call) and _runs_a_model(cut.node))
            ranked.append((doubt + 0.5 * is_op, cut))
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _makes_a_leaf(call: ast.Call) -> bool:
    return syntax.calls(call, "Parameter", "requires_grad_") or bool(syntax.keyword(call, "requires_grad"))


def _runs_a_model(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Name) or syntax.identifier(getattr(call.func, "value", call)) == "self"


def _requires_grad_settings(value: str) -> list[ast.expr | ast.stmt]:
    found: list[ast.expr | ast.stmt] = []
    other = "True" if value == "False" else "False"
    for node in files.mentioning("requires_grad"):
        if isinstance(node, ast.Assign) and syntax.stores_into(node, "requires_grad"):
            found += [node] * (ast.unparse(node.value) != other)
        elif isinstance(node, ast.Call) and syntax.calls(node, "requires_grad_"):
            found += [node] * ((ast.unparse(node.args[0]) if node.args else "True") != other)
    return found


def _freezing() -> ast.AST | None:
    return next(reversed(_requires_grad_settings("False")), None)


def unused_input(scene: Scene, given: Input) -> Finding:
    tracer, stack = _tracer(scene), scene.call.stack
    identifiers = {holder.identifier for holder in given.holders}
    held = [naming.as_written(holder, [stack]) for holder in given.holders]
    call = files.node_at(innermost(stack))
    asked = [] if held or given.made else getattr(call, "args", [])[1:2]  # no variable has it: it is made in the call
    names = list(dict.fromkeys(naming.assigned_names(given.made) + held + [syntax.text(node) for node in asked]))
    name = quoted(names, "an input of grad()")
    lost = f"the output does not depend on {name}"
    reads = [found for found in tracer.trace(_outputs(scene)) if syntax.identifier(found.node) in identifiers]
    found_cuts = [cuts.first_cut(found.into, tracer) for found in reads]
    late = [node for node in _requires_grad_settings("True") if identifiers & _mentioned(syntax.statement(node))]
    stores = [store for identifier in identifiers for store in naming.stores(identifier)]
    made = files.node_at(innermost(given.made))
    if not given.requires_grad:
        remedy = f"Call requires_grad_() on {name} before the forward pass."
        where = _freezing() if not stores or any(holder.depth for holder in given.holders) else None
        result = _finding(
            scene, f"{name} does not require grad", names, "made", where or next(iter(stores), None), remedy
        )
    elif found_cuts and all(found_cuts):
        cut = min(filter(None, found_cuts), key=lambda cut: cut.reason in cuts.HIDING)
        result = _from_cut(scene, cut, lost)
        result.names = list(dict.fromkeys(names[:1] + result.names))
    elif made:
        remedy = (
            f"Make {name} first and compute the output from it, or differentiate with respect to the tensor that"
            " went into the forward pass and take the part that you need."
        )
        result = _finding(scene, f"{lost}, which was made beside or after it", names, "made", made, remedy)
    else:
        remedy = f"Compute the output from this very tensor, after {name} requires grad."
        result = _finding(scene, lost, names, "made", next(iter([*late, *stores[::-1], *asked]), None), remedy)
    result.fixes[0].effect = "The gradient then exists."
    result.avoid = "allow_unused=True, unless it really has no part in the output: the gradient would be None."
    return result


def _mentioned(node: ast.AST) -> set[str]:
    return {syntax.identifier(name) for context in (ast.Load, ast.Store) for name in syntax.variables(node, context)}

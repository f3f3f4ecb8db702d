"""The words and picture for an op that turns every gradient into zero."""

from gradsan.kinds.common import cuts, parameters
from gradsan.kinds.interface import Context
from gradsan.kinds.zero_gradient.deciding import FlatOp
from gradsan.model.events import Cut
from gradsan.model.finding import Finding, Fix
from gradsan.model.graph import Node
from gradsan.model.site import innermost
from gradsan.report.pictures import faults
from gradsan.source import naming
from gradsan.source.excerpts import event

_STRAIGHT_THROUGH = (
    "Let the gradient go straight through it, as in `x + ({} - x).detach()`, or use a smooth op."
)


def finding(flat: FlatOp, seen: Context) -> Finding:
    op = flat.op
    scene = seen.scene(named=False)
    places = seen.places(flat.lost)
    lost = parameters.phrase(parameters.layer_names(flat.lost, places), flat.lost)
    names = parameters.layer_names(flat.lost, places, op.stack)
    names += naming.assigned_names(op.stack, loosely=True)
    problem, summary = _problem_and_remedy(op)
    message = f"no gradient gets to {lost}: {problem}"
    result = Finding("zero-gradient", message, names=list(dict.fromkeys(names)))
    result.origin = innermost(op.stack)
    result.trigger = innermost(scene.call.stack)
    result.events = [
        event("flat", result.origin, point=True),
        event("ran", result.trigger, scene.call.step),
    ]
    result.why = (
        "Every way from the loss to those weights crosses this op, and no small change of its input"
        " shows."
    )
    effect = "Gradient then reaches those weights, so results will change."
    result.fixes = [Fix("reconnect", summary, effect)]
    result.avoid = "a higher learning rate: the gradient is exactly zero."
    if isinstance(op, Node):
        named_scene = parameters.with_names(scene, seen)
        result.picture = faults.flat(named_scene, op, flat.lost, lost.replace("`", ""))
    return result


def _problem_and_remedy(op: Node | Cut) -> tuple[str, str]:
    if isinstance(op, Cut):
        return cuts.sentence(op), _STRAIGHT_THROUGH.format("(x > 0).float()")
    if op.op.endswith("Softmax"):
        return (
            f"this {op.op} runs over a dimension of size 1, so its result never changes",
            "Take it over the dimension that holds the choices. For a single score, use sigmoid().",
        )
    return f"the derivative of {op.op} is zero everywhere", _STRAIGHT_THROUGH.format("x.round()")

"""nan-gradient: a backward pass made a NaN or an infinity that reached a weight. Needs --nan.

The loss can be finite while a derivative is not: sqrt() and norm-like formulas at 0, log() at 0,
acos() at 1. torch.where does not help, because both branches are differentiated and 0 * NaN is NaN.

The mistake:

    point = torch.zeros(2, requires_grad=True)
    point.pow(2).sum().sqrt().backward()

The fix keeps the op's input inside the range where its slope is finite:

    point = torch.zeros(2, requires_grad=True)
    (point.pow(2).sum() + 1e-12).sqrt().backward()

Only the first one is reported, since all later steps inherit it. A loss that GradScaler has scaled
is not checked: overflow is how the scaler finds its scale, and it skips those steps.

Not reported, because clamp() stops the infinity before it reaches the weight:

    point = -torch.ones(2, requires_grad=True)
    point.clamp(min=0).sqrt().sum().backward()
"""

from collections.abc import Iterable

from gradsan.kinds.common.story import call_event
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import NonFinite
from gradsan.model.finding import Finding, Fix
from gradsan.model.scene import Scene
from gradsan.model.site import innermost
from gradsan.model.words import listing
from gradsan.pictures import faults
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event

_GUARDS = {
    "Sqrt": "Keep its input above zero: (x + 1e-12).sqrt(), or x.clamp(min=1e-12).sqrt().",
    "Rsqrt": "Keep its input above zero: (x + 1e-12).rsqrt().",
    "Pow": "Keep the base above zero: x.clamp(min=1e-12).",
    "Log": "Keep its input above zero: x.clamp(min=1e-12).log(), or use log_softmax or logsigmoid.",
    "Log2": "Keep its input above zero: x.clamp(min=1e-12).",
    "Log10": "Keep its input above zero: x.clamp(min=1e-12).",
    "Log1P": "Keep its input above -1.",
    "Div": "Keep the divisor away from zero: x / (y + 1e-12).",
    "Reciprocal": "Keep the divisor away from zero.",
    "Exp": "Keep its input small: x.clamp(max=80), or use logsumexp, softmax or softplus.",
    "Acos": "Keep its input inside (-1, 1): x.clamp(-1 + 1e-6, 1 - 1e-6).",
    "Asin": "Keep its input inside (-1, 1): x.clamp(-1 + 1e-6, 1 - 1e-6).",
    "Atanh": "Keep its input inside (-1, 1): x.clamp(-1 + 1e-6, 1 - 1e-6).",
    "Acosh": "Keep its input above 1: x.clamp(min=1 + 1e-6).",
    "Atan2": "Keep its two inputs from being zero together.",
    "Softmax": "Leave at least one finite score in each row: mask with a large negative number, not with -inf.",
}


class NanGradient(Detector):
    kind, needs, flag, every_call = "nan-gradient", (NonFinite,), "nan", True

    def on_event(self, event: NonFinite, seen: Context) -> Iterable[Verdict]:
        return [_finding(seen.scene(), event)]


def _finding(scene: Scene, found: NonFinite) -> Finding:
    node = scene.graph.nodes[found.node]
    op = node.op
    code = files.node_at(node.site)
    operands = [syntax.text(read) for read in syntax.variables(code)] if code else []
    held = {syntax.identifier(t) for source in scene.graph.inputs_of(node) for t in naming.assigned(source.stack)}
    names = naming.assigned_names(node.stack[:1], loosely=True) + [name for name in operands if name in held]
    names = names or naming.assigned_names(node.stack, loosely=True)
    subject = f"{op} in `{names[0]}`" if names else op
    problem = f"{subject} is not finite in the forward pass" if found.in_forward else f"the gradient of {subject} is"
    message = f"{problem}, and so the gradient is {found.value}" if found.in_forward else f"{problem} {found.value}"
    result = Finding("nan-gradient", message, "error", names, node.site, innermost(scene.call.stack))
    remark = f"where {listing(found.operands, 4)}" if found.operands else ""
    result.events = [event("made", node.site, scene.call.step, remark, point=True), call_event("reached", scene)]
    result.why = "This is the first step at which a gradient that is not finite reaches a weight; the rest follows."
    summary = _GUARDS.get(op, "Keep its input inside the range where it and its slope are finite.")
    result.fixes = [Fix("guard", summary, "Other elements keep their gradients, as good as unchanged.")]
    result.avoid = "torch.where or a mask on the result: the op is still differentiated there, and 0 * NaN is NaN."
    result.picture = faults.at_node(scene, node, f"its gradient is {found.value}", "hands that to the weights")
    if any(user.op in ("Where", "MaskedFill") for user in scene.graph.above([node])[:12]):
        result.notes.append("Its result goes into a selection. Give the op a safe input where it is not selected.")
    return result

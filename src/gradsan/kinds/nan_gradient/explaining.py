"""The words for a NaN, with advice that fits the values that were seen."""

from gradsan.kinds.common import parameters
from gradsan.kinds.common.story import call_event
from gradsan.kinds.interface import Context
from gradsan.kinds.nan_gradient.deciding import NonFiniteWeights, Symptom
from gradsan.model.events import NonFinite, NonFiniteOp
from gradsan.model.failures import NonFiniteInput
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.graph import Node
from gradsan.model.scene import Scene
from gradsan.model.site import innermost
from gradsan.model.words import listing
from gradsan.report.pictures import faults
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event

_KIND = "nan-gradient"
_NEED_POSITIVE = frozenset({"Sqrt", "Rsqrt", "Pow", "Log", "Log2", "Log10"})
"""The ops that make a NaN only from a negative number."""
_SELECTIONS = frozenset({"Where", "MaskedFill", "MaskedSelect", "Index"})
_NEAREST_USERS = 12
_NEGATIVE = (
    "Its input is negative, which adding a tiny number does not cure. Find out why it is; if that"
    " is only rounding, use x.clamp(min=1e-12)."
)
_MOVE_MASK = (
    "Move the mask ahead of the op, so that the op never sees the bad elements: select them out"
    " first, or give it torch.where(mask, x, 1.0)."
)
_FROM_DATA = (
    "No op that was seen made it, so look at the data: drop or fill such values before the model"
    " sees them."
)
_FIND_THE_OP = (
    "Run the program with `gradsan run --nan`, which names the op that makes the first one."
)
_HARDLY_CHANGE = "The gradients of other values hardly change."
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
    "Softmax": (
        "Leave at least one finite score in each row: mask with a large negative number, not with"
        " -inf."
    ),
}
_NODE_OF_FORWARD_OP = {
    "truediv": "Div",
    "rdiv": "Div",
    "rtruediv": "Div",
    "itruediv": "Div",
    "log_softmax": "Softmax",
}


def of_symptom(symptom: Symptom, cause: Finding | None, seen: Context) -> Finding:
    """`cause` is the finding for the bad loss that came first, if its graph showed the op."""
    if isinstance(symptom, NonFiniteWeights):
        names = parameters.layer_names(symptom.leaves, seen.places(symptom.leaves))
        problem = f"the weights of {parameters.phrase(names, symptom.leaves)} are not finite"
        why = _since_when(symptom)
    else:
        names = []
        problem = (
            "the GradScaler skips step after step, since the gradients are not finite at any scale"
        )
        why = (
            "Its scale has fallen to next to nothing, so this is no overflow. No weight is updated."
        )
    if cause:
        cause.why = f"As a result, {problem}. {why}"
        return cause
    call = symptom.bad_loss or symptom.call
    site = innermost(call.stack)
    message = f"by step {symptom.step}, {problem}"
    finding = Finding(_KIND, message, "error", names, site, site, why=why, step=symptom.step)
    remark = "its loss is not finite" if symptom.bad_loss else ""
    finding.events = [event("ran", site, symptom.step, remark)]
    finding.fixes = [Fix("guard", _FIND_THE_OP)]
    finding.notes = [
        "If the loss grew step by step before that, lower the learning rate or clip the gradients."
    ]
    return finding


def _since_when(weights: NonFiniteWeights) -> str:
    if not weights.last_sound_step:
        return "They were never seen finite after an update, so nothing is learned."
    return (
        f"They were last seen finite in step {weights.last_sound_step}. Nothing is learned from"
        " then on."
    )


def refused(failure: NonFiniteInput) -> Finding:
    refusal = event("refused", innermost(failure.stack))
    return _at_forward_op(failure.forward_op, refusal, "makes a later line raise")


def at_op(non_finite: NonFinite, seen: Context) -> Finding:
    forward_op = non_finite.forward_op
    if forward_op is None:
        finding = _at_node(seen.scene(), non_finite)
    else:
        scene = seen.scene(named=False)
        reached = call_event("reached", scene)
        finding = _at_forward_op(forward_op, reached, "gets into the backward pass")
        node = _node_of(forward_op, scene)
        if node:
            remark = f"its result is {forward_op.value}"
            finding.picture = faults.not_finite(seen.scene(), node, remark)
    if non_finite.is_masked:
        finding.fixes[0].summary = _MOVE_MASK
        finding.notes.append(
            "The loss is finite, so something hides the value from it, but not from its gradient."
        )
    finding.step = non_finite.call.step
    return finding


def _node_of(forward_op: NonFiniteOp, scene: Scene) -> Node | None:
    """The last node that the op's line made before the value was seen. The line may run often."""
    nodes = [node for node in scene.graph.nodes if node.stack == forward_op.stack and not node.leaf]
    if not nodes:
        return None
    earlier = [node for node in nodes if node.sequence < forward_op.sequence]
    return max(earlier, key=lambda node: node.sequence, default=nodes[0])


def _at_forward_op(forward_op: NonFiniteOp, end: Event, consequence: str) -> Finding:
    """For a value that the trace of the forward pass saw appear. `end` is where it did harm."""
    names = naming.assigned_names(forward_op.stack[:1], loosely=True)
    if not names:
        names = naming.assigned_names(forward_op.stack, loosely=True)
    if forward_op.is_inherited:
        verb = "is given"
        label = "came in"
        summary = _FROM_DATA
    else:
        verb = "makes"
        label = "made"
        op = _NODE_OF_FORWARD_OP.get(forward_op.op, forward_op.op.title())
        summary = _guard(op, made_nan_in_forward=forward_op.value == "NaN")
    subject = _subject(forward_op.op, names)
    message = f"{subject} {verb} {_noun(forward_op.value)} in the forward pass, which {consequence}"
    result = Finding(_KIND, message, "error", names, innermost(forward_op.stack), end.site)
    remark = _where(forward_op.operands)
    result.events = [event(label, result.origin, end.step, remark, point=True), end]
    result.why = "All that is computed from a NaN is NaN, and an infinity soon gives one."
    result.fixes = [Fix("guard", summary, _HARDLY_CHANGE)]
    result.avoid = "nan_to_num() on the loss: the gradients would still be NaN."
    return result


def _at_node(scene: Scene, non_finite: NonFinite) -> Finding:
    """For a value that was found in the graph, in a node's saved tensors or in its gradient."""
    node = scene.graph.nodes[non_finite.node]
    value = non_finite.value
    names = _names_at(scene, node)
    subject = _subject(node.op, names)
    label = "made"
    summary = _guard(node.op, made_nan_in_forward=non_finite.in_forward and value == "NaN")
    if node.name.startswith("CompiledFunction"):
        message = "a value that is not finite comes out of compiled code, or goes through it"
        summary = "Run the program with `gradsan run --nan --eager`, which names the op."
    elif non_finite.is_inherited:
        message = f"{subject} is given a value that is not finite, and so the gradient is {value}"
        label = "came in"
        summary = _FROM_DATA
    elif non_finite.in_forward:
        message = f"{subject} makes {_noun(value)} in the forward pass"
    else:
        message = f"the gradient of {subject} is {value}"
    result = Finding(_KIND, message, "error", names, node.site, innermost(scene.call.stack))
    result.events = [
        event(label, node.site, scene.call.step, _where(non_finite.operands), point=True),
        call_event("reached", scene),
    ]
    result.why = (
        "This is the first step at which a gradient that is not finite reaches a weight; the rest"
        " follows."
    )
    result.avoid = (
        "torch.where or a mask on the result: the op is still differentiated there, and 0 * NaN is"
        " NaN."
    )
    result.picture = faults.not_finite(scene, node, f"its gradient is {value}")
    result.fixes = [Fix("guard", summary, _HARDLY_CHANGE)]
    users = scene.graph.above([node])[:_NEAREST_USERS]
    if not non_finite.in_forward and any(user.op in _SELECTIONS for user in users):
        summary = f"Its result goes into a selection. {_MOVE_MASK}"
        result.fixes.append(Fix("guard", summary, _HARDLY_CHANGE))
    return result


def _names_at(scene: Scene, node: Node) -> list[str]:
    """The variable that gets the node's result, and those that hold its operands."""
    operands: set[str] = set()
    for source in scene.graph.inputs_of(node):
        operands.update(map(syntax.identifier, naming.assigned(source.stack)))
    names = naming.assigned_names(node.stack[:1], loosely=True)
    code = files.node_at(node.site)
    if code:
        names += [name for name in map(syntax.text, syntax.variables(code)) if name in operands]
    return names or naming.assigned_names(node.stack, loosely=True)


def _guard(op: str, *, made_nan_in_forward: bool) -> str:
    if made_nan_in_forward and op in _NEED_POSITIVE:
        return _NEGATIVE
    return _GUARDS.get(op, "Keep its input inside the range where it and its slope are finite.")


def _subject(op: str, names: list[str]) -> str:
    return f"{op} in `{names[0]}`" if names else op


def _noun(value: str) -> str:
    return "a NaN" if value == "NaN" else "an infinity"


def _where(operands: list[str]) -> str:
    return f"where {listing(operands, 4)}" if operands else ""

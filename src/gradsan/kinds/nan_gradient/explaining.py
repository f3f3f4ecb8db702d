"""The words for a NaN, with advice that fits the values that were seen."""

from gradsan.kinds.common import parameters
from gradsan.kinds.common.story import call_event
from gradsan.kinds.interface import Context
from gradsan.kinds.nan_gradient.deciding import Spoiled, Symptom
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

KIND = "nan-gradient"
_NEED_POSITIVE = frozenset({"Sqrt", "Rsqrt", "Pow", "Log", "Log2", "Log10"})
"""They make a NaN only from a negative number."""
_SELECTIONS = frozenset({"Where", "MaskedFill", "MaskedSelect", "Index"})
_NEAREST_USERS = 12
_NEGATIVE = (
    "Its input is negative, which adding a tiny number does not cure. Find out why it is; if that is only rounding,"
    " use x.clamp(min=1e-12)."
)
_MOVE_MASK = (
    "Move the mask ahead of the op, so that the op never sees the bad elements: select them out first, or give it"
    " torch.where(mask, x, 1.0)."
)
_FROM_DATA = "No op that was seen made it, so look at the data: drop or fill such values before the model sees them."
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
    "Softmax": "Leave at least one finite score in each row: mask with a large negative number, not with -inf.",
}
_SPELLINGS = {
    "truediv": "Div",
    "rdiv": "Div",
    "rtruediv": "Div",
    "itruediv": "Div",
    "log_softmax": "Softmax",
}


def outcome(symptom: Symptom, at_its_op: Finding | None, seen: Context) -> Finding:
    """`at_its_op` is the finding for the bad loss that came first, if its graph showed the op."""
    if isinstance(symptom, Spoiled):
        names = parameters.layer_names(symptom.leaves, seen.places(symptom.leaves))
        message = f"the weights of {parameters.phrase(names, symptom.leaves)} are not finite"
        why = f"They were last seen finite in step {symptom.last_sound_step}. Nothing is learned from then on."
        if not symptom.last_sound_step:
            why = "They were never seen finite after an update, so nothing is learned."
    else:
        names = []
        message = (
            "the GradScaler skips step after step, since the gradients are not finite at any scale"
        )
        why = (
            "Its scale has fallen to next to nothing, so this is no overflow. No weight is updated."
        )
    if at_its_op:
        at_its_op.why = f"As a result, {message}. {why}"
        return at_its_op
    call = symptom.bad_loss or symptom.call
    site = innermost(call.stack)
    finding = Finding(
        KIND, f"by step {symptom.step}, {message}", "error", names, site, site, why=why
    )
    finding.step = symptom.step
    finding.events = [
        event("ran", site, symptom.step, "its loss is not finite" if symptom.bad_loss else "")
    ]
    finding.fixes = [Fix("guard", _FIND_THE_OP)]
    finding.notes = [
        "If the loss grew step by step before that, lower the learning rate or clip the gradients."
    ]
    return finding


def refused(failure: NonFiniteInput) -> Finding:
    return _born(
        failure.forward_op, event("refused", innermost(failure.stack)), "makes a later line raise"
    )


def _maker(nodes: list[Node], forward_op: NonFiniteOp) -> Node:
    """Of the nodes of one line, which may have run many times, the last that was made before the value was seen."""
    earlier = [node for node in nodes if node.sequence < forward_op.sequence]
    return max(earlier, key=lambda node: node.sequence, default=nodes[0])


def at_op(found: NonFinite, seen: Context) -> Finding:
    if found.forward_op is None:
        finding = _at_node(seen.scene(), found)
    else:
        scene = seen.scene(named=False)
        finding = _born(
            found.forward_op, call_event("reached", scene), "gets into the backward pass"
        )
        if made := [
            node
            for node in scene.graph.nodes
            if node.stack == found.forward_op.stack and not node.leaf
        ]:
            remark = f"its result is {found.forward_op.value}"
            finding.picture = faults.not_finite(
                seen.scene(), _maker(made, found.forward_op), remark
            )
    if found.is_masked:
        finding.fixes[0].summary = _MOVE_MASK
        finding.notes.append(
            "The loss is finite, so something hides the value from it, but not from its gradient."
        )
    finding.step = found.call.step
    return finding


def _guard(op: str, *, made_nan_in_forward: bool) -> str:
    if made_nan_in_forward and op in _NEED_POSITIVE:
        return _NEGATIVE
    return _GUARDS.get(op, "Keep its input inside the range where it and its slope are finite.")


def _born(forward_op: NonFiniteOp, end: Event, consequence: str) -> Finding:
    names = naming.assigned_names(forward_op.stack[:1], loosely=True) or naming.assigned_names(
        forward_op.stack, loosely=True
    )
    value = "a NaN" if forward_op.value == "NaN" else "an infinity"
    subject = f"{forward_op.op} in `{names[0]}`" if names else forward_op.op
    verb = "is given" if forward_op.is_inherited else "makes"
    message = f"{subject} {verb} {value} in the forward pass, which {consequence}"
    result = Finding(KIND, message, "error", names, innermost(forward_op.stack), end.site)
    remark = f"where {listing(forward_op.operands, 4)}" if forward_op.operands else ""
    label = "came in" if forward_op.is_inherited else "made"
    result.events = [event(label, result.origin, end.step, remark, point=True), end]
    result.why = "All that is computed from a NaN is NaN, and an infinity soon gives one."
    op = _SPELLINGS.get(forward_op.op, forward_op.op.title())
    summary = (
        _FROM_DATA
        if forward_op.is_inherited
        else _guard(op, made_nan_in_forward=forward_op.value == "NaN")
    )
    result.fixes = [Fix("guard", summary, _HARDLY_CHANGE)]
    result.avoid = "nan_to_num() on the loss: the gradients would still be NaN."
    return result


def _names_at(scene: Scene, node: Node) -> list[str]:
    code = files.node_at(node.site)
    operands = [syntax.text(read) for read in syntax.variables(code)] if code else []
    held = {
        syntax.identifier(t)
        for source in scene.graph.inputs_of(node)
        for t in naming.assigned(source.stack)
    }
    names = naming.assigned_names(node.stack[:1], loosely=True) + [
        name for name in operands if name in held
    ]
    return names or naming.assigned_names(node.stack, loosely=True)


def _at_node(scene: Scene, found: NonFinite) -> Finding:
    node = scene.graph.nodes[found.node]
    names = _names_at(scene, node)
    subject = f"{node.op} in `{names[0]}`" if names else node.op
    label = "made"
    summary = _guard(node.op, made_nan_in_forward=found.in_forward and found.value == "NaN")
    if node.name.startswith("CompiledFunction"):
        message = "a value that is not finite comes out of compiled code, or goes through it"
        summary = "Run the program with `gradsan run --nan --eager`, which names the op."
    elif found.is_inherited:
        message = (
            f"{subject} is given a value that is not finite, and so the gradient is {found.value}"
        )
        label, summary = "came in", _FROM_DATA
    elif found.in_forward:
        message = f"{subject} makes {'a NaN' if found.value == 'NaN' else 'an infinity'} in the forward pass"
    else:
        message = f"the gradient of {subject} is {found.value}"
    result = Finding(KIND, message, "error", names, node.site, innermost(scene.call.stack))
    remark = f"where {listing(found.operands, 4)}" if found.operands else ""
    result.events = [
        event(label, node.site, scene.call.step, remark, point=True),
        call_event("reached", scene),
    ]
    result.why = "This is the first step at which a gradient that is not finite reaches a weight; the rest follows."
    result.fixes = [Fix("guard", summary, _HARDLY_CHANGE)]
    result.avoid = "torch.where or a mask on the result: the op is still differentiated there, and 0 * NaN is NaN."
    remark = f"its gradient is {found.value}"
    result.picture = faults.not_finite(scene, node, remark)
    is_selected = any(user.op in _SELECTIONS for user in scene.graph.above([node])[:_NEAREST_USERS])
    if is_selected and not found.in_forward:
        result.fixes.append(
            Fix("guard", f"Its result goes into a selection. {_MOVE_MASK}", _HARDLY_CHANGE)
        )
    return result

"""The words and edits for each operation that autograd refuses."""

import ast
from typing import NamedTuple

from gradsan.fix.edits import contexts, in_place, intents, leaves
from gradsan.fix.edits.intents import Edits, quote
from gradsan.kinds.common.story import MOST_NAMES
from gradsan.kinds.forbidden_operation import deciding
from gradsan.model.failures import Refusal, Refused, Suspect
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import innermost
from gradsan.model.words import dimensions, quoted
from gradsan.source import effects, files, naming, syntax
from gradsan.source.excerpts import event


class Wording(NamedTuple):
    problem: str
    why: str
    fix_kind: str
    summary: str
    effect: str


_WORDING: dict[Refusal, Wording] = {
    "leaf": Wording(
        "is a leaf that requires grad, and is written to with grad mode on",
        "A leaf is where gradients end up, so autograd cannot make it the result of an op.",
        "no-grad",
        "Write to {name} inside `with torch.no_grad():`.",
        "It stays a leaf, and the write is no part of any graph.",
    ),
    "view": Wording(
        "is a view that cannot be written to",
        "It shares its memory with other tensors, and autograd could not bring their graphs up to"
        " date.",
        "out-of-place",
        "Make a new tensor instead of writing into {name}.",
        "The values and the gradients are those that were meant; it costs one more tensor.",
    ),
    "numpy": Wording(
        "has a graph, so it cannot become a NumPy array",
        "Gradient cannot flow through NumPy, and PyTorch wants you to say that you know.",
        "detach",
        "Call detach() on {name} first. If the result goes into the loss, compute it with torch ops"
        " instead.",
        "No gradient flows through the array.",
    ),
    "deepcopy": Wording(
        "has a graph, so what holds it cannot be deep-copied",
        "Only leaves can be copied: a copy of the result of an op would belong to no graph.",
        "detach",
        "Store {name} without its graph.",
        "No gradient changes, unless a loss is built from the stored value.",
    ),
    "pickle": Wording(
        "has a graph, so it cannot be sent to another process",
        "A graph cannot cross from one process into another.",
        "detach",
        "Send {name} without its graph.",
        "No gradient changes.",
    ),
    "inference": Wording(
        "was made under inference_mode, and is used outside it",
        "Such a tensor can never be saved for backward or written to, even after inference_mode has"
        " ended.",
        "clone",
        "Use a clone() of {name}, taken outside inference_mode. Making it under torch.no_grad()"
        " works too.",
        "It stays a constant.",
    ),
    "non-scalar": Wording(
        "has the shape {shape}, and a gradient needs a single number",
        "backward() and grad() take the derivative of one number.",
        "reduce",
        "Call mean() or sum() on {name} first.",
        "With sum() the gradient grows with the number of elements; with mean() it does not.",
    ),
    "optimizer": Wording(
        "is not a leaf, so no optimizer can train it",
        "Any op on a leaf, even .to(device) or `* 0.01`, gives a tensor whose .grad is never"
        " filled.",
        "make-leaf",
        "Do the op first, and call requires_grad_() on {name} last.",
        "Gradient then stops at it, and fills its .grad.",
    ),
    "flag": Wording(
        "is not a leaf, so its requires_grad cannot be set",
        "The result of an op requires grad if one of its inputs does.",
        "detach",
        "Call detach() on {name}, and set the flag on the result.",
        "No gradient then flows into what made it.",
    ),
    "out": Wording(
        "requires grad, so the op cannot take out=",
        "Autograd records no op that is given a tensor to write its result to.",
        "out-of-place",
        "Drop out=, and use the tensor that the op returns.",
        "The op is then part of the graph.",
    ),
}
_LEAF_THAT_IS_NO_WEIGHT = _WORDING["leaf"]._replace(
    fix_kind="out-of-place",
    summary=(
        "Make a new tensor instead. If {name} only collects results, make it without requires_grad."
    ),
    effect="Gradient then flows through the new tensor to the leaf.",
)


def finding(failure: Refused) -> Finding:
    refused_at = innermost(failure.stack)
    code = files.node_at(refused_at)
    suspect, names = _tensor_at_fault(failure, code)
    made = suspect.leaf_made if failure.refusal == "leaf" else suspect.made
    for holder in suspect.holders:
        names.append(naming.as_written(holder, [failure.stack, made]))
    names = list(dict.fromkeys(names + naming.assigned_names(made)))[:MOST_NAMES]
    name = quoted(names, "a tensor")

    wording = _WORDING[failure.refusal]
    if deciding.needs_new_tensor(failure):
        wording = _LEAF_THAT_IS_NO_WEIGHT
    message = f"{name} {wording.problem.format(shape=dimensions(suspect.shape))}"
    result = Finding("forbidden-operation", message, "error", names, refused_at, refused_at)
    result.why = wording.why
    if made:
        result.origin = made[0]
        remark = f"by {suspect.op}" if suspect.op and failure.refusal != "leaf" else ""
        result.events.append(event("made", made[0], remark=remark, point=True))
    else:
        result.evidence = "inferred"
        result.notes.append(
            "Where it was made was not seen. `gradsan run --trace` traces every step."
        )
    result.events.append(event("refused", refused_at, point=True))
    if failure.refusal == "leaf":
        result.avoid = (
            "`w = w - ...` for a weight: the result is no leaf, and its .grad stays None."
        )
    fix = Fix(wording.fix_kind, wording.summary.format(name=name), wording.effect)
    fix.changes = "nothing"
    if code:
        fix.patches = intents.patches(_edits(failure.refusal, suspect, fix.kind, code))
    result.fixes = [fix]
    return result


def _tensor_at_fault(failure: Refused, code: ast.AST | None) -> tuple[Suspect, list[str]]:
    """The first suspect that the failing line names, and how the line spells it."""
    operands = [suspect for suspect in failure.suspects if suspect.is_operand]
    for variable in _variables_at_fault(failure.refusal, code):
        identifier = syntax.identifier(variable)
        spelling = naming.spelling(variable)
        for suspect in deciding.likeliest_first(operands or failure.suspects, spelling):
            holders = [holder for holder in suspect.holders if holder.identifier == identifier]
            if not holders:
                continue
            if operands and any(holder.inside for holder in holders):
                return suspect, []  # the line names only the container
            return suspect, [spelling]
    candidates = deciding.candidates(failure)
    if candidates:
        return candidates[0], []
    return Suspect([]), []


def _variables_at_fault(refusal: Refusal, code: ast.AST | None) -> list[ast.expr]:
    """The variables in the target of a refused write, or else in all of the failing code."""
    if code is None:
        return []
    target = effects.written_by(code) if refusal in ("leaf", "view") else None
    if target:
        code = effects.base(target)
    elif isinstance(code, ast.stmt):
        code = syntax.header(code)
    return sorted(syntax.variables(code, ast.expr_context), key=syntax.start)


def _edits(refusal: Refusal, suspect: Suspect, fix_kind: str, code: ast.AST) -> Edits:
    if fix_kind == "out-of-place" and effects.written_by(code):
        return [in_place.out_of_place(code, is_refused=refusal == "leaf")]
    if fix_kind == "no-grad" and effects.written_by(code):
        return intents.wrap(contexts.NO_GRAD, [syntax.statement(code)])
    if fix_kind == "make-leaf":
        return [leaves.flag_last(files.node_at(innermost(suspect.made)))]
    if refusal == "numpy":
        return _call_first("detach", code, before="numpy")
    if refusal == "non-scalar":
        return _call_first("mean", code, before="backward")
    if refusal == "deepcopy":
        return _detach_attribute(suspect)
    return []


def _call_first(method: str, code: ast.AST, *, before: str) -> Edits:
    """`x.numpy()` becomes `x.detach().numpy()`."""
    match code:
        case ast.Call(func=ast.Attribute(value=tensor, attr=called) as func) if called == before:
            return [intents.replace(func, f"{quote(tensor)}.{method}().{before}")]
    return []


def _detach_attribute(suspect: Suspect) -> Edits:
    """Detaches every tensor that is assigned to the attribute which holds the suspect."""
    attributes = [holder for holder in suspect.holders if holder.depth and not holder.inside]
    if not attributes:
        return []
    edits: Edits = []
    for store in naming.stores(attributes[0].identifier):
        if isinstance(store, ast.Assign) and not isinstance(store.value, ast.Constant):
            edits.append(intents.replace(store.value, f"{quote(store.value)}.detach()"))
    return edits

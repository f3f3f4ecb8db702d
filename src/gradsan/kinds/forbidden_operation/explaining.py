"""The words and edits for each refusal."""

import ast

from gradsan.fix.edits import contexts, in_place, intents, leaves
from gradsan.fix.edits.intents import Edits, quote
from gradsan.kinds.forbidden_operation import deciding
from gradsan.model.failures import Refusal, Refused, Suspect
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import innermost
from gradsan.model.words import dimensions, quoted
from gradsan.source import effects, files, naming, syntax
from gradsan.source.excerpts import event

_SAME = "No gradient changes."
_WORDS: dict[Refusal, tuple[str, str, str, str, str]] = {
    "leaf": (
        "is a leaf that requires grad, and is written to with grad mode on",
        "A leaf is where gradients end up, so autograd cannot make it the result of an op.",
        "no-grad",
        "Write to {name} inside `with torch.no_grad():`.",
        "It stays a leaf, and the write is no part of any graph.",
    ),
    "view": (
        "is a view that cannot be written to",
        "It shares its memory with other tensors, and autograd could not bring their graphs up to date.",
        "out-of-place",
        "Make a new tensor instead of writing into {name}.",
        "The values and the gradients are those that were meant; it costs one more tensor.",
    ),
    "numpy": (
        "has a graph, so it cannot become a NumPy array",
        "Gradient cannot flow through NumPy, and PyTorch wants you to say that you know.",
        "detach",
        "Call detach() on {name} first. If the result goes into the loss, compute it with torch ops instead.",
        "No gradient flows through the array.",
    ),
    "deepcopy": (
        "has a graph, so what holds it cannot be deep-copied",
        "Only leaves can be copied: a copy of the result of an op would belong to no graph.",
        "detach",
        "Store {name} without its graph.",
        "No gradient changes, unless a loss is built from the stored value.",
    ),
    "pickle": (
        "has a graph, so it cannot be sent to another process",
        "A graph cannot cross from one process into another.",
        "detach",
        "Send {name} without its graph.",
        _SAME,
    ),
    "inference": (
        "was made under inference_mode, and is used outside it",
        "Such a tensor can never be saved for backward or written to, even after inference_mode has ended.",
        "clone",
        "Use a clone() of {name}, taken outside inference_mode. Making it under torch.no_grad() works too.",
        "It stays a constant.",
    ),
    "non-scalar": (
        "has the shape {shape}, and a gradient needs a single number",
        "backward() and grad() take the derivative of one number.",
        "reduce",
        "Call mean() or sum() on {name} first.",
        "With sum() the gradient grows with the number of elements; with mean() it does not.",
    ),
    "optimizer": (
        "is not a leaf, so no optimizer can train it",
        "Any op on a leaf, even .to(device) or `* 0.01`, gives a tensor whose .grad is never filled.",
        "make-leaf",
        "Do the op first, and call requires_grad_() on {name} last.",
        "Gradient then stops at it, and fills its .grad.",
    ),
    "flag": (
        "is not a leaf, so its requires_grad cannot be set",
        "The result of an op requires grad if one of its inputs does.",
        "detach",
        "Call detach() on {name}, and set the flag on the result.",
        "No gradient then flows into what made it.",
    ),
    "out": (
        "requires grad, so the op cannot take out=",
        "Autograd records no op that is given a tensor to write its result to.",
        "out-of-place",
        "Drop out=, and use the tensor that the op returns.",
        "The op is then part of the graph.",
    ),
}


def finding(failure: Refused, *, needs_new_tensor: bool) -> Finding:
    code = files.node_at(innermost(failure.stack))
    suspect, spelled = _choose(failure, code)
    made = suspect.leaf_made if failure.refusal == "leaf" else suspect.made
    held = [naming.as_written(holder, [failure.stack, made]) for holder in suspect.holders]
    names = list(dict.fromkeys(spelled + held + naming.assigned_names(made)))[:5]
    name, failed = quoted(names, "a tensor"), innermost(failure.stack)
    problem, why, kind, summary, effect = _WORDS[failure.refusal]
    message = f"{name} {problem.format(shape=dimensions(suspect.shape))}"
    result = Finding(
        "forbidden-operation", message, "error", names, innermost(made) or failed, failed, why=why
    )
    remark = f"by {suspect.op}" if suspect.op and failure.refusal != "leaf" else ""
    if made:
        result.events.append(event("made", innermost(made), remark=remark, point=True))
    result.events.append(event("refused", failed, point=True))
    if needs_new_tensor:
        kind, effect = "out-of-place", "Gradient then flows through the new tensor to the leaf."
        summary = "Make a new tensor instead. If {name} only collects results, make it without requires_grad."
    if failure.refusal == "leaf":
        result.avoid = (
            "`w = w - ...` for a weight: the result is no leaf, and its .grad stays None."
        )
    edits = _edits(failure, suspect, kind, code)
    result.fixes = [
        Fix(
            kind, summary.replace("{name}", name), effect, intents.patches(edits), changes="nothing"
        )
    ]
    if not made:
        result.evidence = "inferred"
        result.notes.append(
            "Where it was made was not seen. `gradsan run --trace` traces every step."
        )
    return result


def _choose(failure: Refused, code: ast.AST | None) -> tuple[Suspect, list[str]]:
    """The tensor at fault, and how the failing line spells it."""
    written = effects.written_by(code) if code and failure.refusal in ("leaf", "view") else None
    region = (
        effects.base(written)
        if written
        else syntax.header(code)
        if isinstance(code, ast.stmt)
        else code
    )
    reads = sorted(syntax.variables(region, ast.expr_context) if region else [], key=syntax.start)
    operands = [suspect for suspect in failure.suspects if suspect.is_operand]
    for read in reads:
        for suspect in operands or failure.suspects:
            inside = any(
                holder.inside
                for holder in suspect.holders
                if holder.identifier == syntax.identifier(read)
            )
            if any(holder.identifier == syntax.identifier(read) for holder in suspect.holders):
                return suspect, [] if inside and operands else [naming.spelling(read)]
    return next(iter(deciding.candidates(failure)), Suspect([])), []


def _edits(failure: Refused, suspect: Suspect, fix: str, code: ast.AST | None) -> Edits:
    if code is None:
        return [None]
    statement = syntax.statement(code)
    if fix == "out-of-place" and effects.written_by(code):
        return [in_place.out_of_place(code, is_refused=failure.refusal == "leaf")]
    if fix == "no-grad" and effects.written_by(code):
        return intents.wrap(contexts.NO_GRAD, [statement])
    if fix == "make-leaf":
        return [leaves.flag_last(files.node_at(innermost(suspect.made)))]
    method = (
        code.func if isinstance(code, ast.Call) and isinstance(code.func, ast.Attribute) else None
    )
    if method and (failure.refusal, method.attr) in (
        ("numpy", "numpy"),
        ("non-scalar", "backward"),
    ):
        added = "detach" if failure.refusal == "numpy" else "mean"
        return [intents.replace(method, f"{quote(method.value)}.{added}().{method.attr}")]
    attributes = [
        holder.identifier for holder in suspect.holders if holder.depth and not holder.inside
    ]
    if failure.refusal == "deepcopy" and attributes:
        stored = [
            store.value for store in naming.stores(attributes[0]) if isinstance(store, ast.Assign)
        ]
        tensors = [value for value in stored if not isinstance(value, ast.Constant)]
        return [intents.replace(value, f"{quote(value)}.detach()") for value in tensors]
    return [None]

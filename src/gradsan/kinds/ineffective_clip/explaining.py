"""The words and edits for a clip that is of no use."""

import ast

from gradsan.fix.edits import intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.kinds.ineffective_clip.deciding import UselessClip
from gradsan.model.finding import Finding, Fix
from gradsan.model.intent import new_call
from gradsan.model.site import innermost
from gradsan.source import files, syntax
from gradsan.source.excerpts import event

_MESSAGES = {
    "too early": "the gradients are clipped before backward(), when there are none",
    "too late": "the gradients are clipped only after step() has used them",
    "used up": "the clip gets no parameters: it is given an iterator that has run out",
    "scaled": "the gradients are clipped while a GradScaler still has them multiplied",
}


def finding(useless: UselessClip, norm: float | None) -> Finding:
    """`norm` is that of the gradients which the update followed."""
    origin = innermost(useless.clip.stack)
    message = _MESSAGES[useless.problem]
    result = Finding("ineffective-clip", message, origin=origin, trigger=useless.update.site)
    clipped = event("clipped", origin, point=True)
    filled = event("filled", innermost(useless.call.stack), useless.call.step)
    stepped = event("stepped", useless.update.site, useless.update.step)
    if useless.problem == "too early":
        result.events = [clipped, filled, stepped]
    elif useless.problem == "too late":
        result.events = [filled, stepped, clipped]
    else:
        result.events = [filled, clipped, stepped]
    result.fixes = [_fix(useless)]
    if useless.problem == "scaled":
        _explain_scaled(result, useless.clip.scale)
    else:
        _explain_unclipped(result, useless, norm)
    return result


def _explain_scaled(result: Finding, scale: float | None) -> None:
    factor = "the scale"
    if scale:
        factor = f"{scale:,.0f}"
        result.figures["factor"] = 1 / scale
    result.why = (
        f"They are divided by {factor} afterwards, so your limit is in effect smaller by that"
        " factor."
    )


def _explain_unclipped(result: Finding, useless: UselessClip, norm: float | None) -> None:
    result.why = "step() follows the gradients as backward() left them."
    limit = useless.clip.limit
    if not norm or not limit:
        return
    if useless.clip.by_norm and not useless.call.is_scaled:
        result.why += (
            f" In step {useless.call.step} their norm was {norm:.3g}, or {norm / limit:.3g} times"
            " the limit."
        )
        result.figures["factor"] = max(norm / limit, 1.0)


def _fix(useless: UselessClip) -> Fix:
    clip = files.node_at(innermost(useless.clip.stack))
    step = files.node_at(useless.update.site)
    if useless.problem == "used up":
        kind = "reconnect"
        summary = "Keep the parameters in a list, or ask for them anew."
        edits = _as_list(clip)
    elif useless.problem == "scaled":
        kind = "reorder"
        summary = "Call scaler.unscale_(optimizer) before the clip."
        edits = _unscale(clip, step)
    else:
        kind = "reorder"
        summary = "Clip between backward() and step()."
        edits = _move_before_step(clip, step, files.node_at(innermost(useless.call.stack)))
    effect = "The clip then limits each update."
    return Fix(kind, summary, effect, intents.patches(edits), changes="gradients")


def _as_list(clip: ast.AST | None) -> Edits:
    """Puts list() around the iterator, where the clip's argument is assigned."""
    keyword = syntax.keyword(clip, "parameters")
    arguments = [keyword.value] if keyword else getattr(clip, "args", [])
    if not arguments or not isinstance(arguments[0], ast.Name):
        return []
    edits: Edits = []
    for value in scopes.values_of(arguments[0]):
        if isinstance(value, ast.expr):
            edits.append(intents.replace(value, f"{new_call('list')}({quote(value)})"))
    return edits


def _unscale(clip: ast.AST | None, step: ast.AST | None) -> Edits:
    match step:
        case ast.Call(func=ast.Attribute(value=scaler), args=[optimizer]) if clip:
            if syntax.scope(clip) is syntax.scope(step):
                line = f"{syntax.text(scaler)}.{new_call('unscale_')}({syntax.text(optimizer)})"
                return [intents.insert_before(syntax.statement(clip), line)]
    return []


def _move_before_step(
    clip: ast.AST | None, step: ast.AST | None, backward: ast.AST | None
) -> Edits:
    """The clip takes its conditions along, such as `if max_norm:`."""
    if not (clip and step and backward):
        return []
    if syntax.scope(clip) is not syntax.scope(step):
        return []
    moved = syntax.statement(clip)
    while isinstance(above := syntax.parent(moved), ast.If):
        if syntax.contains(above, step) or syntax.contains(above, backward):
            break
        moved = above
    return [intents.delete(moved), intents.insert_before(syntax.statement(step), quote(moved))]

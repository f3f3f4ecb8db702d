"""The words and edits for a clip that is of no use."""

import ast

from gradsan.fix.edits import intents, scopes
from gradsan.fix.edits.intents import Edits, quote
from gradsan.kinds.ineffective_clip.deciding import Miss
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
_LIMITS_THE_UPDATE = "The clip then limits each update."


def finding(miss: Miss, norm: float | None) -> Finding:
    """`norm` is that of the gradients which the update followed."""
    origin = innermost(miss.clip.stack)
    clipped = event("clipped", origin, point=True)
    filled = event("filled", innermost(miss.call.stack), miss.call.step)
    stepped = event("stepped", miss.update.site, miss.update.step)
    orders = {"too early": [clipped, filled, stepped], "too late": [filled, stepped, clipped]}
    result = Finding(
        "ineffective-clip", _MESSAGES[miss.problem], origin=origin, trigger=miss.update.site
    )
    result.events = orders.get(miss.problem, [filled, clipped, stepped])
    result.fixes = [_fix(miss)]
    if miss.problem == "scaled":
        _explain_scaled(result, miss)
    else:
        _explain_unclipped(result, miss, norm)
    return result


def _explain_scaled(result: Finding, miss: Miss) -> None:
    scale = miss.clip.scale
    factor = f"{scale:,.0f}" if scale else "the scale"
    result.why = f"They are divided by {factor} afterwards, so your limit is in effect smaller by that factor."
    if scale:
        result.figures["factor"] = 1 / scale


def _explain_unclipped(result: Finding, miss: Miss, norm: float | None) -> None:
    result.why = "step() follows the gradients as backward() left them."
    limit = miss.clip.limit
    if norm and limit and miss.clip.by_norm and not miss.call.is_scaled:
        result.why += f" In step {miss.call.step} their norm was {norm:.3g}, or {norm / limit:.3g} times the limit."
        result.figures["factor"] = max(norm / limit, 1.0)


def _fix(miss: Miss) -> Fix:
    clip, step = files.node_at(innermost(miss.clip.stack)), files.node_at(miss.update.site)
    if miss.problem == "used up":
        kind, summary, edits = (
            "reconnect",
            "Keep the parameters in a list, or ask for them anew.",
            _as_list(clip),
        )
    elif miss.problem == "scaled":
        kind, summary, edits = (
            "reorder",
            "Call scaler.unscale_(optimizer) before the clip.",
            _unscale(clip, step),
        )
    else:
        kind, summary = "reorder", "Clip between backward() and step()."
        edits = _move_before_step(clip, step, files.node_at(innermost(miss.call.stack)))
    return Fix(kind, summary, _LIMITS_THE_UPDATE, intents.patches(edits), changes="gradients")


def _as_list(clip: ast.AST | None) -> Edits:
    named = syntax.keyword(clip, "parameters")
    given = named.value if named else next(iter(getattr(clip, "args", ())), None)
    if not isinstance(given, ast.Name):
        return [None]
    values = [value for value in scopes.values_of(given) if isinstance(value, ast.expr)]
    return [intents.replace(value, f"{new_call('list')}({quote(value)})") for value in values] or [
        None
    ]


def _unscale(clip: ast.AST | None, step: ast.AST | None) -> Edits:
    match step:
        case ast.Call(func=ast.Attribute(value=scaler), args=[optimizer]) if clip:
            if syntax.scope(clip) is syntax.scope(step):
                line = f"{syntax.text(scaler)}.{new_call('unscale_')}({syntax.text(optimizer)})"
                return [intents.insert_before(syntax.statement(clip), line)]
    return [None]


def _move_before_step(
    clip: ast.AST | None, step: ast.AST | None, backward: ast.AST | None
) -> Edits:
    """The clip takes its conditions along, such as `if max_norm:`."""
    if not (clip and step and backward) or syntax.scope(clip) is not syntax.scope(step):
        return [None]
    moved = syntax.statement(clip)
    while isinstance(above := syntax.parent(moved), ast.If):
        if syntax.contains(above, step) or syntax.contains(above, backward):
            break
        moved = above
    return [intents.delete(moved), intents.insert_before(syntax.statement(step), quote(moved))]

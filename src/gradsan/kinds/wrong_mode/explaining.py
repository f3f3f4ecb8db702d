"""The words and edits for a wrong mode."""

import ast

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.finding import Finding, Fix
from gradsan.model.intent import new_call
from gradsan.model.probed import CallInEvalMode, DropoutInEvalMode
from gradsan.model.site import innermost
from gradsan.model.words import listing
from gradsan.source import files, syntax
from gradsan.source.excerpts import event

_CAUSES = {
    "default": "This function drops values unless it is told `training=False`.",
    "attention": "This function drops values whenever `dropout_p` is above zero.",
    "new layer": "This layer is no part of the model, so eval() has not reached it.",
}
_CURES = {
    "default": "Pass `training=self.training`.",
    "attention": "Pass `dropout_p` only if `self.training`, and 0.0 otherwise.",
    "new layer": "Make the layer once, in __init__, and keep it in an attribute.",
}


def of_training(found: CallInEvalMode) -> Finding:
    switch = files.node_at(innermost(found.mode.stack))
    model = (
        switch.func.value
        if isinstance(switch, ast.Call) and isinstance(switch.func, ast.Attribute)
        else None
    )
    names = [syntax.text(model)] if model else []
    subject = f"`{names[0]}`" if names else "the model"
    origin, trigger = innermost(found.mode.stack), innermost(found.call.stack)
    message = f"{subject} goes on training in the eval mode that a validation left behind"
    result = Finding("wrong-mode", message, names=names, origin=origin, trigger=trigger)
    result.events = [
        event("switched", origin, point=True),
        event("trained", trigger, found.call.step),
    ]
    result.why = f"Eval mode lasts until train() is called. Until then, {listing(found.layers)} act as in a validation."
    patches = intents.patches(_train_in_each_step(found, model))
    summary = "Call train() again before training goes on."
    changes = "updates" if found.mode.trained_by else "model"  # else even the first loss is another
    result.fixes = [
        Fix("set-mode", summary, "Every step then trains alike.", patches, changes=changes)
    ]
    return result


def _train_in_each_step(found: CallInEvalMode, model: ast.expr | None) -> Edits:
    """Not right after the validation: the code that follows the last one may count on eval mode."""
    if (
        model is None or not found.mode.was_uniform
    ):  # train() would also wake the parts that were frozen on purpose
        return [None]
    name = syntax.text(model)
    for call in syntax.nodes_at(found.call.stack):
        loop = next((loop for loop in syntax.loops(call) if isinstance(loop, syntax.Loop)), None)
        if loop and name in map(syntax.text, syntax.variables(loop)):
            return [intents.insert_before(loop.body[0], f"{name}.{new_call('train')}()")]
    return [None]


def of_dropout(found: DropoutInEvalMode) -> Finding:
    origin, switch = innermost(found.stack), innermost(found.mode.stack)
    message = f"`{found.module}` is in eval mode, and still drops {found.rate:.0%} of the values at random"
    result = Finding("wrong-mode", message, names=[found.module], origin=origin, trigger=switch)
    result.events = [event("switched", switch, point=True), event("dropped", origin, point=True)]
    result.why = f"{_CAUSES[found.way]} So the same input gives another prediction each time."
    patches = intents.patches(_follow_mode(files.node_at(origin), found.way))
    effect = "Training stays as it is, and evaluation is no longer random."
    result.fixes = [Fix("set-mode", _CURES[found.way], effect, patches, changes="model")]
    return result


def _follow_mode(call: ast.AST | None, way: str) -> Edits:
    method = call and syntax.scope(call)
    if not (
        isinstance(method, syntax.Function)
        and isinstance(syntax.parent(method), ast.ClassDef)
        and method.args.args
    ):
        return [None]
    training = f"{method.args.args[0].arg}.training"
    if way == "default":
        return [intents.set_keyword(call, "training", training)]
    if way == "attention" and (rate := syntax.keyword(call, "dropout_p")):
        return [intents.replace(rate.value, f"{quote(rate.value)} if {training} else 0.0")]
    return [None]

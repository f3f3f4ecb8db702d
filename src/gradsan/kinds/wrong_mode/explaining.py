"""The words and edits for a wrong mode."""

import ast

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import Edits, quote
from gradsan.model.finding import Finding, Fix
from gradsan.model.intent import new_call
from gradsan.model.probed import CallInEvalMode, DropoutInEvalMode
from gradsan.model.site import innermost
from gradsan.model.words import listing, quoted
from gradsan.source import files, syntax
from gradsan.source.excerpts import event

_CAUSES = {
    "default": "This function drops values unless it is told `training=False`.",
    "attention": "This function drops values whenever `dropout_p` is above zero.",
    "new layer": "This layer is no part of the model, so eval() has not reached it.",
}
_REMEDIES = {
    "default": "Pass `training=self.training`.",
    "attention": "Pass `dropout_p` only if `self.training`, and 0.0 otherwise.",
    "new layer": "Make the layer once, in __init__, and keep it in an attribute.",
}


def training_in_eval_mode(training: CallInEvalMode) -> Finding:
    origin = innermost(training.mode.stack)
    trigger = innermost(training.call.stack)
    switch = files.node_at(origin)
    names = []
    if isinstance(switch, ast.Call) and isinstance(switch.func, ast.Attribute):
        names.append(syntax.text(switch.func.value))
    model = quoted(names, "the model")
    message = f"{model} goes on training in the eval mode that a validation left behind"
    result = Finding("wrong-mode", message, names=names, origin=origin, trigger=trigger)
    result.events = [
        event("switched", origin, point=True),
        event("trained", trigger, training.call.step),
    ]
    result.why = (
        f"Eval mode lasts until train() is called. Until then, {listing(training.layers)} act as in"
        " a validation."
    )
    summary = "Call train() again before training goes on."
    fix = Fix("set-mode", summary, "Every step then trains alike.")
    # If the model has never trained in training mode, the fix changes even the first loss.
    fix.changes = "updates" if training.mode.trained_by else "model"
    # train() would also switch the parts that were put into eval mode on purpose.
    if names and training.mode.was_uniform:
        fix.patches = intents.patches(_train_in_each_step(training, names[0]))
    result.fixes = [fix]
    return result


def _train_in_each_step(training: CallInEvalMode, model: str) -> Edits:
    """Calls train() at the top of the loop. Code after a validation may count on eval mode."""
    for call in syntax.nodes_at(training.call.stack):
        loops = [loop for loop in syntax.loops(call) if isinstance(loop, syntax.Loop)]
        if loops and model in map(syntax.text, syntax.variables(loops[0])):
            return [intents.insert_before(loops[0].body[0], f"{model}.{new_call('train')}()")]
    return []


def dropout_in_eval_mode(dropout: DropoutInEvalMode) -> Finding:
    origin = innermost(dropout.stack)
    switch = innermost(dropout.mode.stack)
    message = (
        f"`{dropout.module}` is in eval mode, and still drops {dropout.rate:.0%} of the values at"
        " random"
    )
    result = Finding("wrong-mode", message, names=[dropout.module], origin=origin, trigger=switch)
    result.events = [event("switched", switch, point=True), event("dropped", origin, point=True)]
    result.why = f"{_CAUSES[dropout.cause]} So the same input gives another prediction each time."
    effect = "Training stays as it is, and evaluation is no longer random."
    patches = intents.patches(_follow_mode(dropout))
    result.fixes = [Fix("set-mode", _REMEDIES[dropout.cause], effect, patches, changes="model")]
    return result


def _follow_mode(dropout: DropoutInEvalMode) -> Edits:
    """Makes the dropout depend on `self.training`, if it is called in a method."""
    call = files.node_at(innermost(dropout.stack))
    if call is None:
        return []
    method = syntax.scope(call)
    if not isinstance(method, syntax.Function) or not method.args.args:
        return []
    if not isinstance(syntax.parent(method), ast.ClassDef):
        return []
    training = f"{method.args.args[0].arg}.training"
    if dropout.cause == "default":
        return [intents.set_keyword(call, "training", training)]
    rate = syntax.keyword(call, "dropout_p")
    if dropout.cause == "attention" and rate:
        return [intents.replace(rate.value, f"{quote(rate.value)} if {training} else 0.0")]
    return []

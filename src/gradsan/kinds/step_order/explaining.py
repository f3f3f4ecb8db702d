"""The words and edits for each wrong order."""

import ast

from gradsan.fix.edits import intents, updates
from gradsan.kinds.common import parameters
from gradsan.kinds.interface import Context
from gradsan.kinds.step_order.deciding.grads import BY_HAND, Cycle, DiscardedGradient
from gradsan.kinds.step_order.deciding.missing_calls import MissingStep
from gradsan.kinds.step_order.deciding.tally import OrderFault
from gradsan.model.events import Call, Update
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.history import History
from gradsan.model.leaves import Place
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import count, listing, quoted
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event

_WEIGHTS_FOLLOW = "The weights then follow their gradients."


def wrong_order(fault: OrderFault, seen: Context) -> Finding:
    cycle = fault.cycle
    if fault.problem == "never cleared":
        layers = parameters.layer_names(cycle.carried, seen.places(cycle.carried))
        return _never_cleared(cycle, layers)
    if fault.problem == "lost micro-batches":
        return _lost_micro_batches(cycle, fault.discarded)
    if fault.other_call:
        layers = parameters.layer_names(cycle.leaves, seen.places(cycle.leaves))
        return _foreign_gradient(cycle, fault.other_call, layers)
    return _empty_step(fault)


def missing_step(missing: MissingStep, places: dict[int, Place], history: History) -> Finding:
    layers = parameters.layer_names(missing.leaves, places)
    built = history.optimizers.get(missing.optimizer)
    built_at = built.stack if built else ()
    if missing.last_update is None:
        return _never_steps(built_at, missing.call, layers)
    return _no_longer_steps(built_at, missing.call, missing.last_update, layers)


def missing_backward(update: Update) -> Finding:
    names = _optimizer_names(update, is_scaled=False)
    message = f"{_step_call(names)} never has gradients to follow: backward() is never called"
    why = "It is backward() that fills .grad. step() leaves a weight without a gradient as it is."
    summary = "Call loss.backward(), with its parentheses, before step()."
    fix = Fix("reorder", summary, "The weights then learn.")
    return _finding(message, names, [event("stepped", update.site)], update.site, why, fix)


def _never_steps(built_at: Stack, call: Call, layers: list[str]) -> Finding:
    names = naming.assigned_names(built_at)
    message = f"{quoted(names, 'an optimizer')} never steps, though gradients reach {_list(layers)}"
    why = "backward() only fills .grad. It is step() that changes the weights."
    fix = Fix("reorder", "Call its step() after backward().", _WEIGHTS_FOLLOW, changes="updates")
    if names and not call.is_scaled:  # a scaled gradient needs its scaler's step
        fix.patches = intents.patches(updates.add_step(innermost(call.stack), names[0]))
    events = [event("optimizer", innermost(built_at)), _filled(call)]
    return _finding(message, names + layers, events, innermost(call.stack), why, fix)


def _no_longer_steps(built_at: Stack, call: Call, last: Update, layers: list[str]) -> Finding:
    if len(layers) == 1:
        message = (
            f"`{layers[0]}` is no longer updated, though backward() goes on filling its gradients"
        )
    else:
        message = (
            "the weights are no longer updated, though backward() goes on filling their gradients"
        )
    why = "backward() only fills .grad. No weight has changed since the updates stopped."
    fix = Fix("reorder", "Find out why this line is no longer reached.", _WEIGHTS_FOLLOW)
    events = [event("stepped", last.site, remark="in earlier steps"), _filled(call)]
    names = naming.assigned_names(built_at)
    return _finding(message, names + layers, events, last.site, why, fix)


def _never_cleared(cycle: Cycle, layers: list[str]) -> Finding:
    names = _optimizer_names(cycle.update, is_scaled=cycle.is_scaled)
    step = cycle.update.site
    alternatives = []
    if cycle.update.optimizer == BY_HAND:
        summary = "Set .grad to None after each update."
        alternatives.append(updates.clear_by_hand(step))
    elif names:
        summary = f"Call {names[0]}.zero_grad() once for each step."
    else:
        summary = "Call zero_grad() once for each step."
    if names:
        # A line that runs several times in a step accumulates, and must not be cleared before.
        accumulates = len({call.stack for call in cycle.calls}) < len(cycle.calls)
        backward = () if accumulates else cycle.calls[-1].stack
        alternatives.append(updates.clear_before(backward, step, names[0]))
        alternatives.append(updates.clear_after(step, names[0]))
    effect = "Each step then follows its own gradient only."
    fix = Fix("zero-grad", summary, effect, intents.patches(*alternatives), changes="gradients")
    message = (
        f"the gradients of {_list(layers)} are not cleared, so each step also follows the earlier"
        " ones"
    )
    why = "backward() adds to .grad, and step() leaves it as it is."
    events = [_filled(cycle.calls[-1]), _stepped(cycle)]
    return _finding(message, names + layers, events, step, why, fix)


def _empty_step(fault: OrderFault) -> Finding:
    cycle = fault.cycle
    discarded = cycle.discarded[-1]
    cleared = _cleared(discarded)
    origin = step = cycle.update.site
    fix = Fix("reorder", "Call step() after backward().", _WEIGHTS_FOLLOW, changes="updates")
    if fault.problem == "step before backward":
        problem = "it comes before backward()"
        backward = innermost(discarded.call.stack)
        fix.patches = intents.patches(updates.move(step, backward, after_clipping=True))
    elif cleared:
        problem = "zero_grad() comes between backward() and step()"
        origin = cleared[0].site
        fix.summary = "Call zero_grad() after step(), or before backward()."
        fix.patches = intents.patches(updates.move(origin, step))
    else:
        problem = "they are cleared between backward() and step()"
    names = _optimizer_names(cycle.update, is_scaled=cycle.is_scaled)
    when = "no longer" if fault.problem == "became empty" else "never"
    message = f"{_step_call(names)} {when} has gradients to follow: {problem}"
    why = "Each gradient is cleared before any step has used it, so nothing is learned."
    events = [_filled(discarded.call), *cleared, _stepped(cycle)]
    return _finding(message, names, events, origin, why, fix)


def _lost_micro_batches(cycle: Cycle, lost: list[DiscardedGradient]) -> Finding:
    cleared = _cleared(lost[-1])
    step = cycle.update.site
    origin = cleared[0].site if cleared else step
    total = count(len(lost) + len(cycle.calls), "gradient")
    message = f"zero_grad() throws away {len(lost)} of the {total} that each step should add up"
    why = "Only the last backward() before a step counts."
    effect = "Each step then follows the sum of all its gradients."
    patches = intents.patches(updates.move(origin, step))
    fix = Fix("reorder", "Call zero_grad() only after step().", effect, patches, changes="updates")
    events = [_filled(lost[-1].call), *cleared, _filled(cycle.calls[-1]), _stepped(cycle)]
    names = _optimizer_names(cycle.update, is_scaled=cycle.is_scaled)
    return _finding(message, names, events, origin, why, fix)


def _foreign_gradient(cycle: Cycle, foreign: Call, layers: list[str]) -> Finding:
    intended = cycle.calls[-1]
    step = cycle.update.site
    names = _optimizer_names(cycle.update, is_scaled=cycle.is_scaled)
    message = (
        f"the step of {_list(layers)} also follows the loss at {innermost(foreign.stack)}, which is"
        " another optimizer's"
    )
    why = (
        "backward() fills the .grad of every network that the loss goes through, and that one was"
        " not cleared since."
    )
    summary = (
        f"Clear the gradients of {_list(layers)} just before the backward() at"
        f" {innermost(intended.stack)}."
    )
    fix = Fix("zero-grad", summary, "The step then follows its own loss only.", changes="gradients")
    if names:
        fix.patches = intents.patches(updates.clear_before(intended.stack, step, names[0]))
    events = [_filled(foreign), _filled(intended), _stepped(cycle)]
    return _finding(message, names + layers, events, step, why, fix)


def _finding(
    message: str, names: list[str], events: list[Event], origin: Site | None, why: str, fix: Fix
) -> Finding:
    last_backward = None
    for happening in events:
        if happening.label == "filled":
            last_backward = happening.site
    return Finding(
        "step-order", message, "warning", names, origin, last_backward, [fix], events, why
    )


def _optimizer_names(update: Update, *, is_scaled: bool) -> list[str]:
    """`optimizer` in `optimizer.step()` and in `scaler.step(optimizer)`."""
    call = files.node_at(update.site)
    if not isinstance(call, ast.Call):
        return []
    if not isinstance(call.func, ast.Attribute) or call.func.attr != "step":
        return []
    if is_scaled and call.args:
        return [syntax.text(call.args[0])]
    return [syntax.text(call.func.value)]


def _step_call(optimizer_names: list[str]) -> str:
    return f"`{optimizer_names[0]}.step()`" if optimizer_names else "step()"


def _list(layers: list[str]) -> str:
    return listing(f"`{name}`" for name in layers) or "its parameters"


def _filled(call: Call) -> Event:
    return event("filled", innermost(call.stack), call.step)


def _stepped(cycle: Cycle) -> Event:
    return event("stepped", cycle.update.site, cycle.update.step)


def _cleared(discarded: DiscardedGradient) -> list[Event]:
    zero_grad = discarded.cleared_by
    if zero_grad and zero_grad.stack:
        return [event("cleared", zero_grad.stack[0], point=True)]
    return []

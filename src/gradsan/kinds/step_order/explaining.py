"""The words and edits for each wrong order."""

import ast

from gradsan.fix.edits import intents, updates
from gradsan.kinds.common import parameters
from gradsan.kinds.interface import Context
from gradsan.kinds.step_order.deciding.accounts import BY_HAND, Cycle, Wipe
from gradsan.kinds.step_order.deciding.order import Misstep, NoStep
from gradsan.model.events import Call, Update
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.history import History
from gradsan.model.leaves import Place
from gradsan.model.site import Site, Stack, innermost
from gradsan.model.words import count, listing
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event


def _optimizer(cycle: Cycle) -> list[str]:
    """`optimizer` in `optimizer.step()` and in `scaler.step(optimizer)`."""
    call = files.node_at(cycle.update.site)
    calls = [*cycle.calls, *(wipe.call for wipe in cycle.wipes)]
    is_scaled = any(one.is_scaled for one in calls)
    if not (
        isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and call.func.attr == "step"
    ):
        return []
    return [syntax.text(call.args[0] if is_scaled and call.args else call.func.value)]


def of_misstep(misstep: Misstep, seen: Context) -> Finding:
    cycle, problem = misstep.cycle, misstep.problem
    if problem == "never cleared":
        return _never_cleared(
            cycle, parameters.layer_names(cycle.carried, seen.places(cycle.carried))
        )
    if problem == "thrown away":
        return _thrown_away(cycle, misstep.wipes)
    if misstep.other_call:
        return _foreign(
            cycle,
            misstep.other_call,
            parameters.layer_names(cycle.leaves, seen.places(cycle.leaves)),
        )
    return _empty_step(
        cycle, is_step_early=problem == "too early", is_late=problem == "empty of late"
    )


def of_no_step(found: NoStep, places: dict[int, Place], history: History) -> Finding:
    layers = parameters.layer_names(found.leaves, places)
    built = history.optimizers.get(found.optimizer)
    if found.last_update is None:
        return _never_steps(built.stack if built else (), found.call, layers)
    names = naming.assigned_names(built.stack) if built else []
    site = found.last_update.site
    message = (
        f"{_whose(layers)} is no longer updated, though backward() goes on filling its gradients"
    )
    if len(layers) != 1:
        message = (
            "the weights are no longer updated, though backward() goes on filling their gradients"
        )
    fix = Fix(
        "reorder",
        "Find out why this line is no longer reached.",
        "The weights then follow their gradients.",
    )
    events = [event("stepped", site, remark="in earlier steps"), _filled(found.call)]
    why = "backward() only fills .grad. No weight has changed since the updates stopped."
    return _finding(message, names + layers, events, site, why, fix)


def without_backward(update: Update) -> Finding:
    names = _optimizer(Cycle(update, set(), []))
    step = f"`{names[0]}.step()`" if names else "step()"
    message = f"{step} never has gradients to follow: backward() is never called"
    fix = Fix(
        "reorder",
        "Call loss.backward(), with its parentheses, before step().",
        "The weights then learn.",
    )
    why = "It is backward() that fills .grad. step() leaves a weight without a gradient as it is."
    return _finding(message, names, [event("stepped", update.site)], update.site, why, fix)


def _finding(
    message: str, names: list[str], events: list[Event], origin: Site | None, why: str, fix: Fix
) -> Finding:
    trigger = next((one.site for one in reversed(events) if one.label == "filled"), None)
    return Finding("step-order", message, "warning", names, origin, trigger, [fix], events, why)


def _filled(call: Call) -> Event:
    return event("filled", innermost(call.stack), call.step)


def _stepped(cycle: Cycle) -> Event:
    return event("stepped", cycle.update.site, cycle.update.step)


def _whose(layers: list[str]) -> str:
    return listing(f"`{name}`" for name in layers) or "its parameters"


def _never_cleared(cycle: Cycle, layers: list[str]) -> Finding:
    names, calls = _optimizer(cycle), cycle.calls
    summary = (
        f"Call {names[0]}.zero_grad() once for each step."
        if names
        else "Call zero_grad() once for each step."
    )
    if cycle.update.optimizer == BY_HAND:
        summary = "Set .grad to None after each update."
    single = calls[-1] if len({call.stack for call in calls}) == len(calls) else None
    step = cycle.update.site
    ways = [updates.clear_by_hand(step)] if cycle.update.optimizer == BY_HAND else []
    for name in names:
        ways += [
            updates.clear_before(single.stack if single else (), step, name),
            updates.clear_after(step, name),
        ]
    fix = Fix(
        "zero-grad",
        summary,
        "Each step then follows its own gradient only.",
        intents.patches(*ways),
        changes="gradients",
    )
    message = f"the gradients of {_whose(layers)} are not cleared, so each step also follows the earlier ones"
    why = "backward() adds to .grad, and step() leaves it as it is."
    return _finding(
        message, names + layers, [_filled(calls[-1]), _stepped(cycle)], cycle.update.site, why, fix
    )


def _cleared(wipe: Wipe) -> list[Event]:
    return [event("cleared", wipe.by.stack[0], point=True)] if wipe.by and wipe.by.stack else []


def _empty_step(cycle: Cycle, *, is_step_early: bool, is_late: bool = False) -> Finding:
    wipe, step = cycle.wipes[-1], cycle.update.site
    cleared, names = _cleared(wipe), _optimizer(cycle)
    if is_step_early or not cleared:
        origin, problem, summary = (
            step,
            "it comes before backward()",
            "Call step() after backward().",
        )
        problem = problem if is_step_early else "they are cleared between backward() and step()"
        edits = (
            updates.move(step, innermost(wipe.call.stack), after_clipping=True)
            if is_step_early
            else [None]
        )
    else:
        origin, problem = cleared[0].site, "zero_grad() comes between backward() and step()"
        summary, edits = (
            "Call zero_grad() after step(), or before backward().",
            updates.move(origin, step),
        )
    fix = Fix(
        "reorder",
        summary,
        "The weights then follow their gradients.",
        intents.patches(edits),
        changes="updates",
    )
    when = "no longer" if is_late else "never"
    message = (
        f"{f'`{names[0]}.step()`' if names else 'step()'} {when} has gradients to follow: {problem}"
    )
    why = "Each gradient is cleared before any step has used it, so nothing is learned."
    return _finding(
        message, names, [_filled(wipe.call), *cleared, _stepped(cycle)], origin, why, fix
    )


def _thrown_away(cycle: Cycle, wipes: list[Wipe]) -> Finding:
    cleared, step = _cleared(wipes[-1]), cycle.update.site
    origin, total = cleared[0].site if cleared else step, len(wipes) + len(cycle.calls)
    effect = "Each step then follows the sum of all its gradients."
    fix = Fix(
        "reorder",
        "Call zero_grad() only after step().",
        effect,
        intents.patches(updates.move(origin, step)),
        changes="updates",
    )
    message = f"zero_grad() throws away {len(wipes)} of the {count(total, 'gradient')} that each step should add up"
    events = [_filled(wipes[-1].call), *cleared, _filled(cycle.calls[-1]), _stepped(cycle)]
    return _finding(
        message,
        _optimizer(cycle),
        events,
        origin,
        "Only the last backward() before a step counts.",
        fix,
    )


def _foreign(cycle: Cycle, call: Call, layers: list[str]) -> Finding:
    own, names = cycle.calls[-1], _optimizer(cycle)
    summary = f"Clear the gradients of {_whose(layers)} just before the backward() at {innermost(own.stack)}."
    fix = Fix(
        "zero-grad",
        summary,
        "The step then follows its own loss only.",
        intents.patches(
            *(updates.clear_before(own.stack, cycle.update.site, name) for name in names)
        ),
        changes="gradients",
    )
    message = f"the step of {_whose(layers)} also follows the loss at {innermost(call.stack)}, which is another optimizer's"
    why = "backward() fills the .grad of every network that the loss goes through, and that one was not cleared since."
    return _finding(
        message,
        names + layers,
        [_filled(call), _filled(own), _stepped(cycle)],
        cycle.update.site,
        why,
        fix,
    )


def _never_steps(built: Stack, call: Call, layers: list[str]) -> Finding:
    names = naming.assigned_names(built)
    message = f"{f'`{names[0]}`' if names else 'an optimizer'} never steps, though gradients reach {_whose(layers)}"
    patches = []
    if names and not call.is_scaled:  # a scaled gradient needs its scaler's step
        patches = intents.patches(updates.add_step(innermost(call.stack), names[0]))
    fix = Fix(
        "reorder",
        "Call its step() after backward().",
        "The weights then follow their gradients.",
        patches,
        changes="updates",
    )
    events = [event("optimizer", innermost(built)), _filled(call)]
    why = "backward() only fills .grad. It is step() that changes the weights."
    return _finding(message, names + layers, events, innermost(call.stack), why, fix)

"""The words for each way in which a parameter goes untrained."""

from collections.abc import Collection
from typing import NamedTuple

from gradsan.fix.edits import intents, leaves, reconnect, register
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.common import cuts, parameters
from gradsan.kinds.interface import Context
from gradsan.kinds.untrained_parameter.deciding.inventory import Fault, Group, Inventory
from gradsan.kinds.untrained_parameter.deciding.standstill import Standstill
from gradsan.model.events import Cut, ParameterMade, RequiresGrad
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.site import Stack, innermost
from gradsan.model.words import count, quoted
from gradsan.report.pictures import gaps
from gradsan.source import files, naming
from gradsan.source.excerpts import event

_KIND = "untrained-parameter"
_THEN_REACHED = "Gradient then reaches it, and the optimizer updates it."
_THEN_UPDATED = "The gradient that it already gets then updates it."


class StandstillWording(NamedTuple):
    problem: str
    fix_kind: str
    summary: str


_STANDSTILLS = {
    "nothing to train": StandstillWording(
        "{} holds no weight that requires grad",
        "register",
        "Turn requires_grad on for the weights that should learn, before the optimizer is built."
        " Check any filter that picks them by name.",
    ),
    "no gradient": StandstillWording(
        "the weights that {} holds get no gradient",
        "register",
        "Build the optimizer from the model's parameters last: after the model is wrapped, sharded,"
        " loaded or replaced. If it was, the graph is cut on the way to the loss, and"
        " `gradsan grads` shows where.",
    ),
    "no rate": StandstillWording(
        "the learning rate of {} is zero",
        "reorder",
        "Give it a rate above zero, and step its scheduler.",
    ),
    "no change": StandstillWording(
        "the steps of {} leave its weights as they are",
        "reconnect",
        "Their gradients are zero, or too small for the learning rate and the dtype."
        " `gradsan grads` shows them layer by layer.",
    ),
}


class IdleDiagnosis(NamedTuple):
    """Why a group that gets gradients is not updated."""

    problem: str
    fix: Fix
    optimizer: Stack
    """Where the optimizer was built that should have it."""


def untrained(fault: Fault, inventory: Inventory, seen: Context) -> Finding:
    group = fault.group
    if fault.cut:
        finding = _cut_off(group, inventory, fault.cut)
    elif fault.cause == "idle":
        finding = _idle(group, inventory, fault.stack)
    elif fault.cause == "not in place":
        finding = _not_in_place(group, inventory, fault.stack)
    else:
        finding = _dropped(group, inventory, fault.stack)
    if fault.is_inferred:
        finding.evidence = "inferred"
    if group.has_trained:
        finding.message = finding.message.replace(" never ", " no longer ", 1)
        stopped = group.leaves[0].still_since
        finding.notes.append(f"It trained at first, and had stopped by step {stopped}.")
    _add_picture(finding, group.identities, seen)
    return finding


def remade(made: ParameterMade, inventory: Inventory, seen: Context) -> Finding:
    names = naming.assigned_names(made.stack, loosely=True)
    subject = quoted(names, "a layer or parameter")
    message = f"{subject} is made anew in every step, so it never learns"
    summary = "Make it once, in __init__, as an attribute of the module."
    effect = "The same weights then serve every step, and the optimizer updates them."
    patches = intents.patches(register.make_once(made.stack))
    fix = Fix("register", summary, effect, patches, changes="model")
    events = [event("made", innermost(made.stack), point=True)]
    finding = _finding(message, names, events, fix, inventory, _only_optimizer(inventory))
    known = seen.history.parameters
    candidates = inventory.leaves.keys() & known.keys()
    _add_picture(finding, {leaf for leaf in candidates if known[leaf].stack == made.stack}, seen)
    return finding


def standing_still(stopped: Standstill, flags: dict[int, RequiresGrad], seen: Context) -> Finding:
    wording = _STANDSTILLS[stopped.reason]
    update = stopped.update
    built = seen.history.optimizers.get(update.optimizer)
    built_at = built.stack if built else ()
    names = naming.assigned_names(built_at)

    events = []
    frozen = [flag for leaf, flag in flags.items() if leaf in stopped.held and not flag.enabled]
    if frozen and stopped.reason == "nothing to train":
        events.append(event("frozen", innermost(frozen[-1].stack), point=True))
    if built_at:
        events.append(event("optimizer", innermost(built_at)))
    events.append(event("stepped", update.site, update.step))

    when = "any more" if stopped.has_trained else "at all"
    problem = wording.problem.format(quoted(names, "the optimizer"))
    message = f"no weight is learning {when}: {problem}"
    finding = Finding(_KIND, message, "warning", names, events[0].site, update.site, events=events)
    updates = count(stopped.updates, "update")
    finding.why = f"No weight has changed in {updates}, from step {stopped.since} on."
    effect = "The weights then follow their gradients."
    finding.fixes = [Fix(wording.fix_kind, wording.summary, effect)]
    finding.figures = {"trained": 0, "updates": stopped.updates}
    return finding


def _idle(group: Group, inventory: Inventory, used: Stack) -> Finding:
    names = _names(group, used)
    if group.place.is_copy or group.is_hidden:
        diagnosis = _unregistered(group, names[0], inventory)
    elif inventory.has_orphans:
        diagnosis = _replaced(group, names[0], inventory)
    else:
        diagnosis = _left_out(group, names[0], inventory)
    message = f"`{names[0]}` gets gradients and never changes: {diagnosis.problem}"
    if group.made:
        where = event("made", innermost(group.made), point=True)
    else:
        where = event("used", innermost(used), point=True)
    finding = _finding(message, names, [where], diagnosis.fix, inventory, diagnosis.optimizer)
    finding.notes.append(
        "If it is meant to stay fixed, call requires_grad_(False) on it, which also saves time."
    )
    return finding


def _unregistered(group: Group, name: str, inventory: Inventory) -> IdleDiagnosis:
    """Its module keeps it in a way that parameters() does not find."""
    fix = Fix("register", "", _THEN_UPDATED, changes="updates")
    if group.modules:
        fix.patches = intents.patches(register.in_module(group.place, group.made))
    problem = "parameters() does not find it"
    if group.place.is_copy:
        problem = "it is a copy of a parameter, which parameters() does not find"
        fix.summary = "Cast or move the values first, and wrap them in nn.Parameter last."
    elif group.leaves[0].is_parameter:
        fix.summary = f"Make `{name}` an nn.ModuleList, nn.ModuleDict or nn.ParameterList."
    else:
        fix.summary = f"Make `{name}` an nn.Parameter."
        fix.changes = "model"
    return IdleDiagnosis(problem, fix, _only_optimizer(inventory))


def _replaced(group: Group, name: str, inventory: Inventory) -> IdleDiagnosis:
    """The optimizer was built from tensors whose place this group has since taken."""
    owners: set[int] = set()
    for leaf in inventory.unreached:
        owners |= inventory.leaves[leaf].optimizers
    optimizer = inventory.built_at(owners or inventory.history.stepping)
    alternatives: list[Edits] = [
        register.build_optimizer_later(optimizer, group.made),
        [register.load_in_place(group.made)],
    ]
    if not inventory.trained:
        variable = str(group.holder)
        alternatives.append([register.give_instead(optimizer, variable, is_module=group.is_module)])
    summary = f"Build the optimizer from `{name}` as it is now, after any layer has been replaced."
    effect = f"{_THEN_UPDATED} A new optimizer starts without the old one's state."
    fix = Fix("register", summary, effect, intents.patches(*alternatives), changes="updates")
    state = "the loss does not use" if inventory.unreached else "are frozen"
    return IdleDiagnosis(f"the optimizer holds other tensors, which {state}", fix, optimizer)


def _left_out(group: Group, name: str, inventory: Inventory) -> IdleDiagnosis:
    """It was never given to an optimizer."""
    variable = str(group.holder)
    is_module = group.is_module
    alternatives: list[Edits] = []
    if inventory.duplicate_optimizers:
        problem = "two optimizers hold the same other parameters"
        summary = f"Build one of them from `{name}`."
        optimizer = inventory.built_at(inventory.duplicate_optimizers)
        alternatives.append([register.give_instead(optimizer, variable, is_module=is_module)])
    else:
        problem = "no optimizer holds it"
        summary = f"Give `{name}` to the optimizer."
        optimizer = _only_optimizer(inventory)
        if group.beside_trained:
            alternatives.append(register.build_optimizer_later(optimizer, group.made))
        alternatives += [
            [register.give_too(optimizer, variable, is_module=is_module)],
            register.add_group(optimizer, group.made, variable, is_module=is_module),
        ]
    fix = Fix("register", summary, _THEN_UPDATED, intents.patches(*alternatives), changes="updates")
    return IdleDiagnosis(problem, fix, optimizer)


def _not_in_place(group: Group, inventory: Inventory, update: Stack) -> Finding:
    names = _names(group, update)
    message = (
        f"`{names[0]}` gets gradients and never changes: its update makes a new tensor, and leaves"
        " it as it is"
    )
    summary = "Update it in place, as in `w -= lr * w.grad`, inside `with torch.no_grad():`."
    patches = intents.patches(leaves.update_in_place(files.node_at(innermost(update)), clear=False))
    fix = Fix("register", summary, _THEN_UPDATED, patches, changes="updates")
    events = [event("updated", innermost(update), point=True)]
    return _finding(message, names, events, fix, inventory, optimizer=())


def _cut_off(group: Group, inventory: Inventory, cut: Cut) -> Finding:
    patches = cuts.reconnections(cut)
    fix = Fix("reconnect", cuts.remedy(cut), _THEN_REACHED, patches, changes="gradients")
    return _unreached(group, inventory, cut.stack, cuts.sentence(cut), cuts.events(cut), fix)


def _dropped(group: Group, inventory: Inventory, used: Stack) -> Finding:
    call = files.node_at(innermost(used))
    summary = "Pass its result on to the rest of the forward pass."
    patches = intents.patches([reconnect.keep_result(call)])
    fix = Fix("reconnect", summary, _THEN_REACHED, patches, changes="model")
    events = [event("dropped", innermost(used), point=True)]
    finding = _unreached(group, inventory, used, "its result goes into no loss", events, fix)
    # Only a trial can show that these fit, so they go in a second fix, which reports do not print.
    guesses = intents.patches(reconnect.use_result(call))
    if guesses:
        summary = (
            "If it is a stage of the forward pass, go on from its result and not from its input."
        )
        finding.fixes.append(Fix("reconnect", summary, _THEN_REACHED, guesses, changes="model"))
    return finding


def _unreached(
    group: Group, inventory: Inventory, used: Stack, problem: str, events: list[Event], fix: Fix
) -> Finding:
    names = _names(group, used)
    message = f"`{names[0]}` is in the optimizer and never gets a gradient: {problem}"
    optimizer = inventory.built_at(group.leaves[0].optimizers)
    return _finding(message, names, events, fix, inventory, optimizer)


def _finding(
    message: str,
    names: list[str],
    events: list[Event],
    fix: Fix,
    inventory: Inventory,
    optimizer: Stack,
) -> Finding:
    names = list(dict.fromkeys(names))
    finding = Finding(_KIND, message, "warning", names, events[-1].site, fixes=[fix], events=events)
    if optimizer:
        finding.events.append(event("optimizer", innermost(optimizer)))
    trained = inventory.trained_size
    total = inventory.total_size
    if not trained:
        finding.why = f"None of {count(total, 'parameter value')} is being trained."
    elif trained < total:
        finding.why = f"Only {trained:,} of {count(total, 'parameter value')} are being trained."
    else:  # the values at fault are not parameters, or could not be counted
        finding.why = "The other weights are being trained, so the loss may still go down."
    finding.figures = {"trained": trained, "total": total}
    return finding


def _add_picture(finding: Finding, identities: Collection[int], seen: Context) -> None:
    name = finding.names[0] if finding.names else "the parameter"
    scene = parameters.with_names(seen.scene(named=False), seen)
    finding.picture = gaps.untrained(scene, identities, name, finding.origin)


def _names(group: Group, used: Stack) -> list[str]:
    written = naming.as_written(group.holder, [used, group.made])
    best = written
    items = group.holder.inside
    if items and items[0].container == "module":  # one layer of a ModuleList whose others train
        best += "".join(map(str, items))
    return [best, written, group.holder.variable, str(group.place.holder)]


def _only_optimizer(inventory: Inventory) -> Stack:
    stepping = inventory.history.stepping
    return inventory.built_at(stepping) if len(stepping) == 1 else ()

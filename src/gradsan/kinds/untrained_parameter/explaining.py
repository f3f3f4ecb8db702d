"""The words for each way in which a parameter goes untrained."""

from collections.abc import Collection

from gradsan.fix.edits import intents, leaves, reconnect, register
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.common import cuts, parameters
from gradsan.kinds.interface import Context
from gradsan.kinds.untrained_parameter.deciding.census import Census, Fault, Group
from gradsan.kinds.untrained_parameter.deciding.standstill import Standstill
from gradsan.model.events import Cut, ParameterMade, RequiresGrad
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.site import Stack, innermost
from gradsan.model.words import count, quoted
from gradsan.report.pictures import gaps
from gradsan.source import files, naming
from gradsan.source.excerpts import event

_REACHES = "Gradient then reaches it, and the optimizer updates it."
_STANDSTILLS = {
    "nothing to train": (
        "{} holds no weight that requires grad",
        "register",
        "Turn requires_grad on for the weights that should learn, before the optimizer is built. Check any filter"
        " that picks them by name.",
    ),
    "no gradient": (
        "the weights that {} holds get no gradient",
        "register",
        "Build the optimizer from the model's parameters last: after the model is wrapped, sharded, loaded or"
        " replaced. If it was, the graph is cut on the way to the loss, and `gradsan grads` shows where.",
    ),
    "no rate": (
        "the learning rate of {} is zero",
        "reorder",
        "Give it a rate above zero, and step its scheduler.",
    ),
    "no change": (
        "the steps of {} leave its weights as they are",
        "reconnect",
        "Their gradients are zero, or too small for the learning rate and the dtype. `gradsan grads` shows them layer"
        " by layer.",
    ),
}


def _finding(
    message: str, names: list[str], events: list[Event], fix: Fix, census: Census, optimizer: Stack
) -> Finding:
    result = Finding(
        "untrained-parameter",
        message,
        "warning",
        list(dict.fromkeys(names)),
        events[-1].site,
        fixes=[fix],
    )
    result.events = events + [event("optimizer", innermost(optimizer))] * bool(optimizer)
    trained, total = census.size(census.trained), census.total
    result.why = f"Only {trained:,} of {count(total, 'parameter value')} are being trained."
    if (
        trained >= total
    ):  # the values at fault are no parameters, or not among those that could be counted
        result.why = "The other weights are being trained, so the loss may still go down."
    if not trained:
        result.why = f"None of {count(total, 'parameter value')} is being trained."
    result.figures = {"trained": trained, "total": total}
    return result


def of(fault: Fault, census: Census, seen: Context) -> Finding:
    group = fault.group
    if fault.cut:
        finding = _cut_off(group, census, fault.cut)
    else:
        finding = {"idle": _idle, "not in place": _not_in_place, "dropped": _dropped}[fault.cause](
            group, census, fault.stack
        )
    if fault.is_inferred:
        finding.evidence = "inferred"
    if group.has_trained:
        finding.message = finding.message.replace(" never ", " no longer ", 1)
        finding.notes.append(
            f"It trained at first, and had stopped by step {group.leaves[0].still_since}."
        )
    return _with_picture(finding, group.identities, seen)


def _with_picture(finding: Finding, identities: Collection[int], seen: Context) -> Finding:
    name = next(iter(finding.names), "the parameter")
    scene = parameters.with_names(seen.scene(named=False), seen)
    finding.picture = gaps.untrained(scene, identities, name, finding.origin)
    return finding


def standing_still(found: Standstill, flags: dict[int, RequiresGrad], seen: Context) -> Finding:
    problem, fix_kind, summary = _STANDSTILLS[found.reason]
    built = seen.history.optimizers.get(found.update.optimizer)
    stack = built.stack if built else ()
    names = naming.assigned_names(stack)
    events = [event("optimizer", innermost(stack))] if stack else []
    frozen = [flag for key, flag in flags.items() if key in found.held and not flag.enabled]
    if frozen and found.reason == "nothing to train":
        events.insert(0, event("frozen", innermost(frozen[-1].stack), point=True))
    events.append(event("stepped", found.update.site, found.update.step))
    when = "any more" if found.has_trained else "at all"
    message = f"no weight is learning {when}: {problem.format(quoted(names, 'the optimizer'))}"
    finding = Finding(
        "untrained-parameter", message, "warning", names, events[0].site, found.update.site
    )
    finding.events = events
    finding.why = (
        f"No weight has changed in {count(found.updates, 'update')}, from step {found.since} on."
    )
    finding.fixes = [Fix(fix_kind, summary, "The weights then follow their gradients.")]
    finding.figures = {"trained": 0, "updates": found.updates}
    return finding


def _names(group: Group, used: Stack) -> list[str]:
    written = naming.as_written(group.holder, [used, group.made])
    items = group.holder.inside  # one layer of a ModuleList or ModuleDict, whose other layers train
    own = (
        written + "".join(map(str, items)) if items and items[0].container == "module" else written
    )
    return [own, written, group.holder.variable, str(group.place.holder)]


def _only_optimizer(census: Census) -> Stack:
    return census.optimizer(census.history.stepping) if len(census.history.stepping) == 1 else ()


def remade(made: ParameterMade, census: Census, seen: Context) -> Finding:
    names = naming.assigned_names(made.stack, loosely=True)
    effect = "The same weights then serve every step, and the optimizer updates them."
    fix = Fix(
        "register",
        "Make it once, in __init__, as an attribute of the module.",
        effect,
        intents.patches(register.make_once(made.stack)),
        changes="model",
    )
    message = (
        f"{quoted(names, 'a layer or parameter')} is made anew in every step, so it never learns"
    )
    events = [event("made", innermost(made.stack), point=True)]
    known = seen.history.parameters
    alike = {key for key in census.leaves if key in known and known[key].stack == made.stack}
    return _with_picture(
        _finding(message, names, events, fix, census, _only_optimizer(census)), alike, seen
    )


def _idle(group: Group, census: Census, used: Stack) -> Finding:
    names, leaf, optimizer = _names(group, used), group.leaves[0], _only_optimizer(census)
    variable, is_module = str(group.holder), group.place.owners[group.depth].kind == "module"
    effect, changes = "The gradient that it already gets then updates it.", "updates"
    ways: list[Edits]
    if group.place.is_copy:
        ways = [register.in_module(group.place, group.made)] if group.modules else []
        problem = "it is a copy of a parameter, which parameters() does not find"
        summary = "Cast or move the values first, and wrap them in nn.Parameter last."
    elif group.is_hidden:
        wrapper = (
            "an nn.ModuleList, nn.ModuleDict or nn.ParameterList"
            if leaf.is_parameter
            else "an nn.Parameter"
        )
        problem, summary = "parameters() does not find it", f"Make `{names[0]}` {wrapper}."
        ways, changes = (
            [register.in_module(group.place, group.made)],
            "updates" if leaf.is_parameter else "model",
        )
    elif census.has_orphans:
        problem = "the optimizer holds other tensors, which " + (
            "the loss does not use" if census.unreached else "are frozen"
        )
        summary = f"Build the optimizer from `{names[0]}` as it is now, after any layer has been replaced."
        owners = {number for key in census.unreached for number in census.leaves[key].optimizers}
        optimizer = census.optimizer(owners or census.history.stepping)
        ways = [
            register.build_optimizer_later(optimizer, group.made),
            [register.load_in_place(group.made)],
        ]
        ways += [[register.give_instead(optimizer, variable, is_module=is_module)]] * (
            not census.trained
        )
        effect += " A new optimizer starts without the old one's state."
    elif census.doubled:
        problem, summary = (
            "two optimizers hold the same other parameters",
            f"Build one of them from `{names[0]}`.",
        )
        optimizer = census.optimizer(census.doubled)
        ways = [[register.give_instead(optimizer, variable, is_module=is_module)]]
    else:
        problem, summary = "no optimizer holds it", f"Give `{names[0]}` to the optimizer."
        ways = [register.build_optimizer_later(optimizer, group.made)] * group.beside_trained
        ways += [[register.give_too(optimizer, variable, is_module=is_module)]]
        ways += [register.add_group(optimizer, group.made, variable, is_module=is_module)]
    fix = Fix("register", summary, effect, intents.patches(*ways), changes=changes)
    where = event("made" if group.made else "used", innermost(group.made or used), point=True)
    result = _finding(
        f"`{names[0]}` gets gradients and never changes: {problem}",
        names,
        [where],
        fix,
        census,
        optimizer,
    )
    result.notes.append(
        "If it is meant to stay fixed, call requires_grad_(False) on it, which also saves time."
    )
    return result


def _not_in_place(group: Group, census: Census, update: Stack) -> Finding:
    names = _names(group, update)
    summary = "Update it in place, as in `w -= lr * w.grad`, inside `with torch.no_grad():`."
    patches = intents.patches(leaves.update_in_place(files.node_at(innermost(update)), clear=False))
    fix = Fix(
        "register",
        summary,
        "The gradient that it already gets then updates it.",
        patches,
        changes="updates",
    )
    message = f"`{names[0]}` gets gradients and never changes: its update makes a new tensor, and leaves it as it is"
    return _finding(
        message, names, [event("updated", innermost(update), point=True)], fix, census, ()
    )


def _unreached(
    group: Group, census: Census, used: Stack, problem: str, events: list[Event], fix: Fix
) -> Finding:
    names, optimizer = _names(group, used), census.optimizer(group.leaves[0].optimizers)
    message = f"`{names[0]}` is in the optimizer and never gets a gradient: {problem}"
    return _finding(message, names, events, fix, census, optimizer)


def _cut_off(group: Group, census: Census, cut: Cut) -> Finding:
    fix = Fix("reconnect", cuts.remedy(cut), _REACHES, cuts.reconnections(cut), changes="gradients")
    return _unreached(group, census, cut.stack, cuts.sentence(cut), cuts.events(cut), fix)


def _dropped(group: Group, census: Census, used: Stack) -> Finding:
    patches = intents.patches([reconnect.keep_result(files.node_at(innermost(used)))])
    fix = Fix(
        "reconnect",
        "Pass its result on to the rest of the forward pass.",
        _REACHES,
        patches,
        changes="model",
    )
    events = [event("dropped", innermost(used), point=True)]
    finding = _unreached(group, census, used, "its result goes into no loss", events, fix)
    # It is a guess, which only a trial shows to fit, so it is not the edit that a report prints.
    if guesses := intents.patches(reconnect.use_result(files.node_at(innermost(used)))):
        summary = (
            "If it is a stage of the forward pass, go on from its result and not from its input."
        )
        finding.fixes.append(Fix("reconnect", summary, _REACHES, guesses, changes="model"))
    return finding

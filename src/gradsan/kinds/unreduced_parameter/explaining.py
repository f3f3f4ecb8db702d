"""The words and edits for a gradient that DistributedDataParallel (DDP) does not average."""

import ast

from gradsan.fix.edits import calls, flow, intents, reconnect
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.common import cuts
from gradsan.kinds.common.story import MOST_NAMES
from gradsan.kinds.unreduced_parameter import deciding
from gradsan.kinds.unreduced_parameter.deciding import Bypass, MissingGradient
from gradsan.model.events import Call, Replica
from gradsan.model.failures import ReadyTwice, Unreduced
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.history import History
from gradsan.model.probed import Converted
from gradsan.model.site import Site, innermost
from gradsan.model.words import listing
from gradsan.source import files, syntax
from gradsan.source.excerpts import event

_KIND = "unreduced-parameter"
_SAME_GRADIENT = "All ranks then follow the same gradient."


def waiting(failure: Unreduced, history: History) -> Finding:
    replica = failure.replica
    missing = deciding.missing_gradient(failure, history)
    reason, events = _reason_and_events(missing)
    if not events:
        made = history.parameters.get(failure.leaves[0])
        events = [event("made", innermost(made.stack if made else replica.stack), point=True)]
    names = [replica.names[leaf] for leaf in failure.leaves]
    listed = listing(f"`{name}`" for name in names)
    message = f"DDP waits on rank {replica.rank} for the gradient of {listed}: {reason}"
    result = Finding(_KIND, message, "error", names[:MOST_NAMES], events[-1].site, events=events)
    result.trigger = innermost(failure.stack)
    if missing.call:
        result.events.append(event("ran", innermost(missing.call.stack), missing.call.step))
    result.events.append(event("failed", result.trigger))
    if missing.is_untraced:
        result.evidence = "inferred"
    result.why = "Each rank must give a gradient for every parameter before any of them can go on."
    result.fixes = [_reconnect(missing), _find_unused_parameters(missing, replica)]
    return result


def _reason_and_events(missing: MissingGradient) -> tuple[str, list[Event]]:
    if missing.cut:
        return cuts.sentence(missing.cut), cuts.events(missing.cut)
    if missing.is_untraced:
        reason, label = "the loss did not reach it", "last seen"
    elif missing.was_used_in_step:
        reason, label = "its result did not go into the loss", "used"
    elif missing.use:
        reason, label = "this step skipped it", "skipped"
    else:
        return "the forward pass does not use it", []
    if missing.use is None:
        return reason, []
    return reason, [event(label, innermost(missing.use.stack), point=True)]


def _reconnect(missing: MissingGradient) -> Fix:
    if missing.cut:
        patches = cuts.reconnections(missing.cut)
        return Fix("reconnect", cuts.remedy(missing.cut), "", patches, changes="gradients")
    if missing.was_used_in_step and not missing.is_untraced:
        action = "Let its result count in the loss"
    else:
        action = "Use it in every step"
    summary = f"{action}, or freeze or remove it before the model is wrapped."
    return Fix("reconnect", summary, changes="gradients")


def _find_unused_parameters(missing: MissingGradient, replica: Replica) -> Fix:
    summary = "If it is meant to sit out some steps, pass find_unused_parameters=True to DDP."
    effect = "That costs a walk of the graph in each step."
    fix = Fix("register", summary, effect, changes="gradients")
    # For a parameter that ran in this step, the flag would only hide the fault.
    if not missing.cut and not missing.was_used_in_step:
        wrapping = files.node_at(innermost(replica.stack))
        edit = intents.set_keyword(wrapping, "find_unused_parameters", "True")
        fix.patches = intents.patches([edit])
    return fix


def ready_twice(failure: ReadyTwice) -> Finding:
    replica = failure.replica
    call = failure.call
    if failure.region:
        origin = innermost(failure.region)
        reason = "a reentrant checkpoint sends one of its own"
        summary = "Pass use_reentrant=False to checkpoint()."
        effect = "One pass then covers all uses of the parameter."
        patches = calls.non_reentrant([failure.region])
        fix = Fix("non-reentrant", summary, effect, patches, changes="nothing")
    else:
        use = replica.uses.get(failure.leaf)
        origin = innermost(use.stack if use else call.stack)
        reason = "it gets one more after DDP's own"
        summary = (
            "Use the parameter inside the model's forward(), and call backward() once for each"
            " forward pass."
        )
        fix = Fix("reconnect", summary, "DDP then averages the sum of its gradients.")
    name = replica.names[failure.leaf]
    message = f"DDP gets two gradients for `{name}` on rank {replica.rank} in one step: {reason}"
    result = Finding(_KIND, message, "error", [name], origin, innermost(call.stack), [fix])
    result.events = [event("used", origin, point=True), event("failed", result.trigger, call.step)]
    result.why = (
        "DDP sends a gradient to the other ranks as soon as it has one, and cannot add to it later."
    )
    return result


def bypassed(bypass: Bypass) -> Finding:
    replica = bypass.replica
    leaf = _in_order(bypass.leaves, replica)[0]
    origin = innermost(replica.entries.get(leaf) or replica.uses[leaf].stack)
    problem = "is trained without going through DDP"
    result = _drifting_apart(bypass, problem, "bypassed", origin)
    result.why = (
        "DDP averages gradients only after its own forward pass. Each rank here trains a model of"
        " its own."
    )
    summary = "Call the wrapper itself, and not its .module or a method of that."
    patches = intents.patches([reconnect.through_wrapper(files.node_at(origin))])
    result.fixes = [Fix("reconnect", summary, _SAME_GRADIENT, patches, changes="gradients")]
    return result


def converted(conversion: Converted, call: Call) -> Finding:
    replica = conversion.replica
    origin = innermost(conversion.stack)
    problem = "is converted after DDP has wrapped it"
    result = _drifting_apart(Bypass(replica, call, conversion.leaves), problem, "converted", origin)
    result.why = (
        "DDP's hooks stay with each weight's old dtype and device, so no gradient is averaged any"
        " more."
    )
    summary = (
        "Convert the model before you wrap it. To save or export it in another form, convert a"
        " copy."
    )
    edits = _convert_first(files.node_at(origin), files.node_at(innermost(replica.stack)))
    patches = intents.patches(edits)
    result.fixes = [Fix("reorder", summary, _SAME_GRADIENT, patches, changes="gradients")]
    return result


def _drifting_apart(bypass: Bypass, problem: str, label: str, origin: Site | None) -> Finding:
    replica, call, leaves = bypass
    names = [replica.names[leaf] for leaf in _in_order(leaves, replica)[:1]]
    message = f"the model {problem}, so the ranks drift apart"
    result = Finding(_KIND, message, "warning", names, origin, innermost(call.stack))
    result.events = [
        event("wrapped", innermost(replica.stack)),
        event(label, origin, point=True),
        event("ran", result.trigger, call.step),
    ]
    return result


def _in_order(leaves: frozenset[int], replica: Replica) -> list[int]:
    return [leaf for leaf in replica.names if leaf in leaves]


def _convert_first(conversion: ast.AST | None, wrapping: ast.AST | None) -> Edits:
    if conversion is None or wrapping is None:
        return []
    converts = syntax.statement(conversion)
    wraps = syntax.statement(wrapping)
    if converts not in syntax.block(wraps) or flow.reads(converts) & flow.writes(wraps):
        return []
    return [intents.delete(converts), intents.insert_before(wraps, intents.quote(converts))]

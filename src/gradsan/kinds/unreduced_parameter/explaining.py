"""The words and edits for a gradient that the ranks do not share."""

import ast
from collections.abc import Iterable

from gradsan.fix.edits import calls, flow, intents, reconnect
from gradsan.fix.edits.intents import Edits
from gradsan.kinds.common import cuts
from gradsan.kinds.unreduced_parameter.deciding import Bypass
from gradsan.model.events import Call, Cut, Replica
from gradsan.model.failures import ReadyTwice, Unreduced
from gradsan.model.finding import Finding, Fix
from gradsan.model.history import History
from gradsan.model.probed import Converted
from gradsan.model.site import innermost
from gradsan.model.words import listing
from gradsan.source import files, syntax
from gradsan.source.excerpts import event

KIND = "unreduced-parameter"


def _names(replica: Replica, leaves: Iterable[int]) -> list[str]:
    return [replica.names[key] for key in leaves]


def waiting(failure: Unreduced, history: History) -> Finding:
    replica, leaves = failure.replica, failure.leaves
    names, last = (
        _names(replica, leaves),
        next((call for call in reversed(history.calls) if not call.nested), None),
    )
    since = history.step_began(last) if last else 0
    use, made = replica.uses.get(leaves[0]), history.parameters.get(leaves[0])
    taken = [cut for cut in history.traced(Cut, since) if leaves[0] in cut.leaves]
    cut = next((cut for cut in taken if last and cut in last.cuts), None)
    summary = "Use it in every step, or freeze or remove it before the model is wrapped."
    if cut:
        reason, events, summary = cuts.sentence(cut), cuts.events(cut), cuts.remedy(cut)
    elif last and not last.traced:
        reason, events = (
            "the loss did not reach it",
            [event("last seen", innermost(use.stack), point=True)] if use else [],
        )
    elif use and use.before >= since:
        reason, events = (
            "its result did not go into the loss",
            [event("used", innermost(use.stack), point=True)],
        )
        summary = (
            "Let its result count in the loss, or freeze or remove it before the model is wrapped."
        )
    elif use:
        reason, events = (
            "this step skipped it",
            [event("skipped", innermost(use.stack), point=True)],
        )
    else:
        reason, events = "the forward pass does not use it", []
    events = events or [event("made", innermost(made.stack if made else replica.stack), point=True)]
    message = f"DDP waits on rank {replica.rank} for the gradient of {listing(f'`{n}`' for n in names)}: {reason}"
    result = Finding(KIND, message, "error", names[:5], events[-1].site, innermost(failure.stack))
    result.events = [*events, *([event("ran", innermost(last.stack), last.step)] if last else [])]
    result.events.append(event("failed", result.trigger))
    result.evidence = "inferred" if last and not last.traced else None
    result.why = "Each rank must give a gradient for every parameter before any of them can go on."
    other = "If it is meant to sit out some steps, pass find_unused_parameters=True to DDP."
    was_skipped = not cut and not (
        use and use.before >= since
    )  # otherwise the flag would only hide the fault
    flag = intents.set_keyword(
        files.node_at(innermost(replica.stack)), "find_unused_parameters", "True"
    )
    result.fixes = [
        Fix("reconnect", summary, "", cuts.reconnections(cut) if cut else [], changes="gradients"),
        Fix(
            "register",
            other,
            "That costs a walk of the graph in each step.",
            intents.patches([flag] * was_skipped),
            changes="gradients",
        ),
    ]
    return result


def twice(failure: ReadyTwice) -> Finding:
    replica, call = failure.replica, failure.call
    names, use = _names(replica, [failure.leaf]), replica.uses.get(failure.leaf)
    origin = innermost(failure.region or (use.stack if use else call.stack))
    reason = (
        "a reentrant checkpoint sends one of its own"
        if failure.region
        else "it gets one more after DDP's own"
    )
    message = (
        f"DDP gets two gradients for `{names[0]}` on rank {replica.rank} in one step: {reason}"
    )
    result = Finding(KIND, message, "error", names, origin, innermost(call.stack))
    result.events = [event("used", origin, point=True), event("failed", result.trigger, call.step)]
    result.why = (
        "DDP sends a gradient to the other ranks as soon as it has one, and cannot add to it later."
    )
    if failure.region:
        effect = "One pass then covers all uses of the parameter."
        patches = calls.non_reentrant([failure.region])
        result.fixes = [
            Fix(
                "non-reentrant",
                "Pass use_reentrant=False to checkpoint().",
                effect,
                patches,
                changes="nothing",
            )
        ]
    else:
        summary = "Use the parameter inside the model's forward(), and call backward() once for each forward pass."
        result.fixes = [Fix("reconnect", summary, "DDP then averages the sum of its gradients.")]
    return result


def bypassed(bypass: Bypass) -> Finding:
    replica, call, reached = bypass
    leaves = [key for key in replica.names if key in reached]
    origin = innermost(replica.entries.get(leaves[0]) or replica.uses[leaves[0]].stack)
    message = "the model is trained without going through DDP, so the ranks drift apart"
    result = Finding(
        KIND, message, "warning", _names(replica, leaves[:1]), origin, innermost(call.stack)
    )
    result.events = [
        event("wrapped", innermost(replica.stack)),
        event("bypassed", origin, point=True),
    ]
    result.events.append(event("ran", result.trigger, call.step))
    result.why = "DDP averages gradients only after its own forward pass. Each rank here trains a model of its own."
    summary = "Call the wrapper itself, and not its .module or a method of that."
    patches = intents.patches([reconnect.through_wrapper(files.node_at(origin))])
    result.fixes = [
        Fix(
            "reconnect",
            summary,
            "All ranks then follow the same gradient.",
            patches,
            changes="gradients",
        )
    ]
    return result


def converted(found: Converted, call: Call) -> Finding:
    replica, origin = found.replica, innermost(found.stack)
    names = _names(replica, [key for key in replica.names if key in found.leaves][:1])
    message = "the model is converted after DDP has wrapped it, so the ranks drift apart"
    result = Finding(KIND, message, "warning", names, origin, innermost(call.stack))
    result.events = [
        event("wrapped", innermost(replica.stack)),
        event("converted", origin, point=True),
    ]
    result.events.append(event("ran", result.trigger, call.step))
    result.why = "DDP's hooks stay with each weight's old dtype and device, so no gradient is averaged any more."
    summary = "Convert the model before you wrap it. To save or export it in another form, convert a copy."
    patches = intents.patches(
        _convert_first(files.node_at(origin), files.node_at(innermost(replica.stack)))
    )
    result.fixes = [
        Fix(
            "reorder",
            summary,
            "All ranks then follow the same gradient.",
            patches,
            changes="gradients",
        )
    ]
    return result


def _convert_first(conversion: ast.AST | None, wrapping: ast.AST | None) -> Edits:
    if not (conversion and wrapping):
        return [None]
    late, early = syntax.statement(conversion), syntax.statement(wrapping)
    if late not in syntax.block(early) or flow.reads(late) & flow.writes(early):
        return [None]
    return [intents.delete(late), intents.insert_before(early, intents.quote(late))]

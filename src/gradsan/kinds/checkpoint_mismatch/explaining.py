"""The words and edits for a checkpointed region that differs when rerun, or drops its gradients."""

from gradsan.fix.edits import calls
from gradsan.kinds.common import parameters
from gradsan.kinds.common.story import call_event, untraced
from gradsan.model.events import Call, Cut, Mismatch, RegionOp
from gradsan.model.failures import RecomputeFailed
from gradsan.model.finding import Event, Finding, Fix
from gradsan.model.leaves import Place
from gradsan.model.scene import Scene
from gradsan.model.site import innermost
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event

_KIND = "checkpoint-mismatch"


def failed(failure: RecomputeFailed, scene: Scene) -> Finding:
    result = differs(failure.mismatch or Mismatch((), None, None))
    result.severity = "error"
    result.trigger = innermost(failure.call.stack)
    result.events.append(call_event("failed", scene))
    if failure.mismatch is None:
        result.notes += untraced(failure.call, "the op that differs")
    return result


def differs(mismatch: Mismatch) -> Finding:
    if mismatch.forward == mismatch.recomputed:
        events = _op_events("differs", mismatch.forward)
    else:
        events = _op_events("first", mismatch.forward) + _op_events("second", mismatch.recomputed)
    sites = [op_event.site for op_event in events if op_event.site]
    origin = sites[0] if sites else innermost(mismatch.region)
    names = naming.assigned_names((origin,), loosely=True) if origin else []
    if mismatch.region:
        events.insert(0, event("region", innermost(mismatch.region)))
    difference = _difference(mismatch.forward, mismatch.recomputed)
    message = f"a checkpointed region is not the same when it runs again: {difference}"
    result = Finding(_KIND, message, "warning", names, origin, events=events)
    result.why = (
        "backward() takes the gradient of the second run, and the loss came from the first."
    )
    if mismatch.draws_anew:
        result.why += " The second run drew new random numbers, such as another dropout mask."
        summary = "Use torch.utils.checkpoint, which draws the same random numbers again."
    else:
        summary = (
            "Make the region depend only on its arguments: draw random choices and update state"
            " outside it."
        )
        result.avoid = (
            'determinism_check="none": an error would go, and the gradients would be wrong.'
        )
    effect = "The gradients are then those of the model without checkpoints."
    result.fixes = [Fix("make-pure", summary, effect)]
    return result


def _difference(first: RegionOp | None, second: RegionOp | None) -> str:
    if first is None and second is None:
        return "it gives something else"
    if first is None or second is None or (first.op, first.site) != (second.op, second.site):
        return "it runs other ops"
    op = first.op or "an op"
    if first.form == second.form:
        return f"{op} gives other values"
    return f"{op} gives {second.form} in place of {first.form}"


def _op_events(label: str, op: RegionOp | None) -> list[Event]:
    if op is None:
        return []
    remark = f"{op.op} gives {op.form}" if op.op else f"a tensor of {op.form} is saved"
    return [event(label, op.site, remark=remark, point=True)]


def drops(cut: Cut, call: Call, lost: set[int], places: dict[int, Place]) -> Finding:
    layers = parameters.layer_names(lost, places)
    message = (
        f"no gradient gets to {parameters.phrase(layers, lost)}: a reentrant checkpoint has no"
        " input that requires grad"
    )
    result = Finding(_KIND, message, "warning", layers, innermost(cut.stack), innermost(call.stack))
    result.events = [
        event("region", result.origin, point=True),
        event("ran", result.trigger, call.step),
    ]
    result.why = (
        "A reentrant checkpoint joins the graph through its inputs, and not through the weights"
        " inside it."
    )
    summary = "Pass use_reentrant=False to checkpoint()."
    if not syntax.calls(files.node_at(result.origin), "checkpoint", "checkpoint_sequential"):
        summary += ' In transformers, pass gradient_checkpointing_kwargs={"use_reentrant": False}.'
    effect = "Those weights are then trained, so results will change."
    patches = calls.non_reentrant([cut.stack])
    result.fixes = [
        Fix("non-reentrant", summary, effect, patches, changes="gradients"),
        Fix("reconnect", "Call requires_grad_() on the input of the first region."),
    ]
    return result

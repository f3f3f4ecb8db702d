"""The words and edits for a checkpointed region that differs when it runs again, or drops its gradients."""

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

KIND = "checkpoint-mismatch"


def failed(failure: RecomputeFailed, scene: Scene) -> Finding:
    result = differs(failure.mismatch or Mismatch((), None, None))
    result.severity, result.trigger = "error", innermost(failure.call.stack)
    result.events.append(call_event("failed", scene))
    if failure.mismatch is None:
        result.notes += untraced(failure.call, "the op that differs")
    return result


def _step(label: str, op: RegionOp | None) -> list[Event]:
    what = op and (f"{op.op} gives {op.form}" if op.op else f"a tensor of {op.form} is saved")
    return [event(label, op.site, remark=what, point=True)] if op and what else []


def differs(found: Mismatch) -> Finding:
    first, second = found.forward, found.recomputed
    if first and first == second:
        problem, ops = f"{first.op or 'an op'} gives other values", _step("differs", first)
    else:
        problem = "it runs other ops" if first or second else "it gives something else"
        if first and second and (first.op, first.site) == (second.op, second.site):
            problem = f"{first.op or 'an op'} gives {second.form} in place of {first.form}"
        ops = _step("first", first) + _step("second", second)
    origin = next((one.site for one in ops if one.site), innermost(found.region))
    names = naming.assigned_names((origin,), loosely=True) if origin else []
    result = Finding(
        KIND,
        f"a checkpointed region is not the same when it runs again: {problem}",
        "warning",
        names,
        origin,
    )
    result.events = [event("region", innermost(found.region)), *ops] if found.region else ops
    result.why = (
        "backward() takes the gradient of the second run, and the loss came from the first."
    )
    summary = "Make the region depend only on its arguments: draw random choices and update state outside it."
    result.fixes = [
        Fix("make-pure", summary, "The gradients are then those of the model without checkpoints.")
    ]
    result.avoid = 'determinism_check="none": an error would go, and the gradients would be wrong.'
    if found.draws_anew:
        result.why += " The second run drew new random numbers, such as another dropout mask."
        result.fixes[
            0
        ].summary = "Use torch.utils.checkpoint, which draws the same random numbers again."
        result.avoid = ""
    return result


def drops(cut: Cut, call: Call, lost: set[int], places: dict[int, Place] | None) -> Finding:
    layers = parameters.layer_names(lost, places)
    message = f"no gradient gets to {parameters.phrase(layers, lost)}: a reentrant checkpoint has no input that requires grad"
    result = Finding(KIND, message, "warning", layers, innermost(cut.stack), innermost(call.stack))
    result.events = [
        event("region", result.origin, point=True),
        event("ran", result.trigger, call.step),
    ]
    result.why = "A reentrant checkpoint joins the graph through its inputs, and not through the weights inside it."
    summary, patches = "Pass use_reentrant=False to checkpoint().", calls.non_reentrant([cut.stack])
    if not syntax.calls(files.node_at(result.origin), "checkpoint", "checkpoint_sequential"):
        summary += ' In transformers, pass gradient_checkpointing_kwargs={"use_reentrant": False}.'
    result.fixes = [
        Fix(
            "non-reentrant",
            summary,
            "Those weights are then trained, so results will change.",
            patches,
            changes="gradients",
        ),
        Fix("reconnect", "Call requires_grad_() on the input of the first region."),
    ]
    return result

"""The words for weights whose updates round away."""

from gradsan.kinds.common import optimizers, parameters
from gradsan.kinds.interface import Context
from gradsan.model.finding import Finding, Fix
from gradsan.model.probed import HalfStep
from gradsan.model.site import innermost
from gradsan.model.words import count
from gradsan.source.excerpts import event


def finding(step: HalfStep, stuck: dict[int, int], seen: Context) -> Finding:
    history = seen.history
    names = parameters.layer_names(stuck, seen.places(set(stuck)))
    updates = optimizers.updates_of(step.optimizer, history)
    stepped = updates[-1].site if updates else None
    message = f"the updates of {parameters.phrase(names, stuck)} are rounded away in {step.dtype}"
    result = Finding("lost-update", message, names=names, origin=stepped, trigger=stepped)
    for leaf in stuck:
        if leaf in history.parameters:
            result.events.append(event("made", innermost(history.parameters[leaf].stack)))
            break
    result.events.append(event("stepped", stepped))
    least = min(stuck.values())
    share = "none" if least == 100 else f"at most {100 - least}%"
    result.why = (
        f"In {len(stuck)} of {count(len(step.stuck), 'weight')}, {share} of the sampled values"
        f" changed in {step.steps} steps. An update has to be larger than half the gap between two"
        f" neighboring {step.dtype} numbers."
    )
    result.figures = {"stuck_weights": len(stuck), "stuck_share": least / 100}
    summary = "Keep the weights in float32, and run the forward pass under torch.autocast."
    result.fixes = [Fix("raise-precision", summary, "Small updates then add up.")]
    return result

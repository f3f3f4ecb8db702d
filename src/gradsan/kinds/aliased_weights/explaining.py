"""The words and the edit for a state that follows the live weights."""

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import quote
from gradsan.model.finding import Finding, Fix
from gradsan.model.intent import imported, new_call
from gradsan.model.probed import LiveStateUsed, SelfAverage
from gradsan.model.site import innermost
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event


def finding(state: LiveStateUsed, step: int) -> Finding:
    origin, trigger = innermost(state.taken), innermost(state.used)
    names = naming.assigned_names(state.taken)
    subject = f"`{names[0]}`" if names else "the state"
    message = f"{subject} no longer holds the weights of step {state.taken_in}: it has followed the live ones"
    result = Finding("aliased-weights", message, names=names, origin=origin, trigger=trigger)
    result.events = [
        event("taken", origin, state.taken_in, point=True),
        event(state.use, trigger, step),
    ]
    result.why = "state_dict() copies nothing. Its tensors share memory with the weights, and change with them."
    call = files.node_at(origin)
    copied = None
    if call and syntax.calls(call, "state_dict"):
        copied = intents.replace(call, f"{imported('copy')}.{new_call('deepcopy')}({quote(call)})")
    summary = "Keep a copy, with copy.deepcopy()."
    effect = "It then stays as it was when you took it."
    result.fixes = [Fix("copy", summary, effect, intents.patches([copied]), changes="gradients")]
    return result


def of_average(average: SelfAverage) -> Finding:
    origin = innermost(average.stack)
    result = Finding(
        "aliased-weights", "a running average is the trained model itself", origin=origin
    )
    result.events = [event("averaged", origin, point=True)]
    result.why = "Both sides of this line are the same weights, so nothing is averaged."
    summary = "Make the averaged model with copy.deepcopy(model)."
    result.fixes = [Fix("copy", summary, "It then trails the trained weights.")]
    return result

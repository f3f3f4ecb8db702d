"""The words and the edit for a state that follows the live weights."""

from gradsan.fix.edits import intents
from gradsan.fix.edits.intents import quote
from gradsan.model.finding import Finding, Fix
from gradsan.model.intent import imported, new_call
from gradsan.model.probed import LiveStateUsed, SelfAverage
from gradsan.model.site import innermost
from gradsan.model.words import quoted
from gradsan.source import files, naming, syntax
from gradsan.source.excerpts import event


def live_state(state: LiveStateUsed, step: int) -> Finding:
    origin = innermost(state.taken)
    trigger = innermost(state.used)
    names = naming.assigned_names(state.taken)
    message = (
        f"{quoted(names, 'the state')} no longer holds the weights of step {state.taken_in}: it has"
        " followed the live ones"
    )
    result = Finding("aliased-weights", message, names=names, origin=origin, trigger=trigger)
    result.events = [
        event("taken", origin, state.taken_in, point=True),
        event(state.use, trigger, step),
    ]
    result.why = (
        "state_dict() copies nothing. Its tensors share memory with the weights, and change with"
        " them."
    )
    summary = "Keep a copy, with copy.deepcopy()."
    fix = Fix("copy", summary, "It then stays as it was when you took it.", changes="gradients")
    call = files.node_at(origin)
    if call and syntax.calls(call, "state_dict"):
        copied = f"{imported('copy')}.{new_call('deepcopy')}({quote(call)})"
        fix.patches = intents.patches([intents.replace(call, copied)])
    result.fixes = [fix]
    return result


def self_average(average: SelfAverage) -> Finding:
    origin = innermost(average.stack)
    message = "a running average is the trained model itself"
    result = Finding("aliased-weights", message, origin=origin)
    result.events = [event("averaged", origin, point=True)]
    result.why = "Both sides of this line are the same weights, so nothing is averaged."
    summary = "Make the averaged model with copy.deepcopy(model)."
    result.fixes = [Fix("copy", summary, "It then trails the trained weights.")]
    return result

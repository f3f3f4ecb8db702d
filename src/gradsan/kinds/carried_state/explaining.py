"""The words and edits for a value that is carried from one step into the next."""

from itertools import chain

from gradsan.fix.edits import detach, intents, reset
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value
from gradsan.kinds.carried_state import deciding
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.kinds.common.reuse.variables import quoted_name
from gradsan.model.finding import Finding, Fix, Patch
from gradsan.model.site import Stack
from gradsan.model.words import quoted


def finding(reuse: NamedReuse) -> Finding:
    values = reuse.values(carried=True)
    names = reuse.aliases(carried=True)
    message = f"{quoted(names)} carries the graph of one step into the next"
    result = reuse.finding("carried-state", message, values, names)
    result.why = (
        "A tensor keeps the history of how it was computed, and backward() can go through a history"
        " only once."
    )
    result.fixes = fixes(reuse, values, also=[])
    if reuse.updated:
        harm = "through weights that have since changed"
    else:
        harm = "and add their gradients again"
    result.avoid = f"retain_graph=True: every step would walk all earlier ones, {harm}."
    return result


def fixes(reuse: NamedReuse, values: list[Value], also: Edits) -> list[Fix]:
    """The edits in `also` are made along with each fix."""
    backward = reuse.earlier.stack
    resets = _one_patch([reset.reset(value, backward) for value in values], also)
    if deciding.collects_the_loss(reuse.observed):
        return [_start_afresh(values, backward, resets, also)]

    name = quoted_name(values, "the value")
    alternatives = [edits + also for edits in detach.between_steps(values, backward)]
    detaching = Fix(
        "detach",
        f"Keep the values of {name} and drop their history.",
        "Gradients then stop at the start of each step.",
        intents.patches(*alternatives),
        changes="later-steps",
    )
    resetting = Fix(
        "reset",
        f"If the steps are unrelated, reset {name} at the start of each.",
        "Neither values nor gradients then pass between steps.",
        resets,
        changes="later-steps",
    )
    # A state that is handed from call to call is meant to last. One in an attribute may just have
    # been forgotten.
    resetting.rival = bool(resets) and "." in values[0].name
    return [detaching, resetting]


def _start_afresh(values: list[Value], backward: Stack, resets: list[Patch], also: Edits) -> Fix:
    summary = f"Start {quoted_name(values, 'the value')} afresh after each step."
    effect = (
        "Each step then trains on its own terms only. Detaching the terms instead would stop the"
        " training."
    )
    patches = resets
    is_collection = values and values[0].layout
    if is_collection:
        patches = _one_patch([reset.clear(value, backward) for value in values], also) + resets
    else:
        effect += " To log a total over several steps, add up .item() in another variable."
    return Fix("reset", summary, effect, patches, changes="later-steps")


def _one_patch(edits_per_value: list[Edits], also: Edits) -> list[Patch]:
    if not edits_per_value:
        return []
    return intents.patches([*chain.from_iterable(edits_per_value), *also])

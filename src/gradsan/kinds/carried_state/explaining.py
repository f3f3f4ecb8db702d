"""The words and edits for a value that is carried from one step into the next."""

from gradsan.fix.edits import detach, intents, reset
from gradsan.fix.edits.intents import Edits
from gradsan.fix.edits.values import Value
from gradsan.kinds.carried_state import deciding
from gradsan.kinds.common.reuse.explaining import NamedReuse
from gradsan.model.finding import Finding, Fix, Patch
from gradsan.model.words import quoted


def finding(reuse: NamedReuse) -> Finding:
    values, names = reuse.values(carried=True), reuse.aliases(carried=True)
    message = f"{quoted(names)} carries the graph of one step into the next"
    result = reuse.finding("carried-state", message, values, names)
    result.why = "A tensor keeps the history of how it was computed, and backward() can go through a history only once."
    result.fixes = fixes(reuse, values)
    result.avoid = "retain_graph=True: every step would walk all earlier ones" + (
        ", through weights that have since changed."
        if reuse.updated
        else ", and add their gradients again."
    )
    return result


def fixes(reuse: NamedReuse, values: list[Value], also: Edits | None = None) -> list[Fix]:
    """`also` is edited along with each."""
    backward, name = reuse.earlier.stack, quoted([value.name for value in values], "the value")

    def patches(*ways: list[Edits]) -> list[Patch]:
        return intents.patches(
            *([edit for edits in way for edit in edits] + (also or []) for way in ways if way)
        )

    resetting = patches([reset.reset(value, backward) for value in values])
    if deciding.collects_the_loss(reuse.observed):
        is_collection = bool(values and values[0].layout)
        emptying = (
            patches([reset.clear(value, backward) for value in values]) if is_collection else []
        )
        effect = "Each step then trains on its own terms only. Detaching the terms instead would stop the training."
        if not is_collection:
            effect += " To log a total over several steps, add up .item() in another variable."
        return [
            Fix(
                "reset",
                f"Start {name} afresh after each step.",
                effect,
                emptying + resetting,
                changes="later-steps",
            )
        ]

    detaching = patches(*([way] for way in detach.between_steps(values, backward)))
    effect = "Gradients then stop at the start of each step."
    first = Fix(
        "detach",
        f"Keep the values of {name} and drop their history.",
        effect,
        detaching,
        changes="later-steps",
    )
    summary = f"If the steps are unrelated, reset {name} at the start of each."
    # A state that is handed from call to call is meant to last; one on an object may just have been forgotten.
    rival = bool(resetting) and "." in values[0].name
    return [
        first,
        Fix(
            "reset",
            summary,
            "Neither values nor gradients then pass between steps.",
            resetting,
            rival,
            "later-steps",
        ),
    ]

"""The words for a custom Function whose backward is wrong."""

from gradsan.kinds.common import parameters
from gradsan.kinds.common.story import call_event
from gradsan.kinds.interface import Context
from gradsan.model.events import CustomFunction, WrongGradient
from gradsan.model.failures import BadGradients
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import innermost
from gradsan.model.words import count, listing
from gradsan.report.pictures import faults
from gradsan.source.excerpts import event


def refused(failure: BadGradients, seen: Context) -> Finding:
    function, scene = failure.function, seen.scene(named=False)
    argument = _argument(function, failure.position or 0)
    if failure.counts:
        wanted, given = failure.counts
        problem = f"returns {count(given, 'gradient')} for {count(wanted, 'argument')}"
        summary = f"Return {count(wanted, 'value')}, one for each argument of forward"
        if len(function.arguments) >= wanted:
            summary += f": {listing((f'`{name}`' for name in function.arguments[:wanted]), 12)}"
        summary += ". Where an argument needs no gradient, return None in its place."
    elif failure.shapes:
        problem = f"returns a gradient of shape {failure.shapes[1]} for {argument}, which has {failure.shapes[0]}"
        summary = (
            "Give each gradient the shape of its argument, and return them in the order of forward."
        )
    else:
        problem = f"returns a gradient that does not fit {argument}"
        summary = "Return the gradients in the order of forward's arguments, with None for those that are no tensor."
    result = _finding(function, problem, summary)
    result.severity, result.trigger = "error", innermost(scene.call.stack)
    result.events = [
        event("applied", failure.node.site),
        *result.events,
        call_event("failed", scene),
    ]
    result.why = "PyTorch hands each returned gradient to the argument in the same place."
    result.picture = faults.wrong_gradients(parameters.with_names(scene, seen), failure.node)
    return result


def mismatched(found: WrongGradient) -> Finding:
    argument = _argument(found.function, found.argument)
    problem = f"gives a gradient for {argument} that is off by {found.error:.0%}"
    if found.given is None:
        problem = f"gives no gradient for {argument}, though the result depends on it"
    elif found.factor is not None:
        problem = f"gives {found.factor:.4g} times the right gradient for {argument}"
    summary = f"Correct the formula for {argument}. torch.autograd.gradcheck can test it."
    result = _finding(found.function, problem, summary)
    result.trigger, result.figures = innermost(found.stack), {"relative_error": found.error}
    result.events.insert(0, event("applied", result.trigger))
    result.why = (
        f"On this run's inputs, along one direction, the forward has a slope of {found.expected:.4g} and the"
        f" backward gives {found.given or 0:.4g}."
    )
    return result


def _argument(function: CustomFunction, position: int) -> str:
    return (
        f"`{function.arguments[position]}`"
        if position < len(function.arguments)
        else f"argument {position + 1}"
    )


def _finding(function: CustomFunction, problem: str, summary: str) -> Finding:
    origin = function.returns[-1] if function.returns else None
    result = Finding(
        "wrong-backward",
        f"`{function.name}.backward` {problem}",
        "warning",
        [function.name],
        origin,
    )
    result.events, result.evidence = (
        [event("returned", origin)],
        "inferred" if len(function.returns) > 1 else None,
    )
    result.fixes = [
        Fix(
            "correct-backward",
            summary,
            "All that comes before the Function then gets its true gradient.",
        )
    ]
    return result

"""The words for a custom Function whose backward is wrong."""

from gradsan.kinds.common import parameters
from gradsan.kinds.common.story import call_event
from gradsan.kinds.interface import Context
from gradsan.model.events import CustomFunction, WrongGradient
from gradsan.model.failures import BadGradients
from gradsan.model.finding import Finding, Fix
from gradsan.model.site import Site, innermost
from gradsan.model.words import count, listing
from gradsan.report.pictures import faults
from gradsan.source.excerpts import event


def refused(failure: BadGradients, seen: Context) -> Finding:
    """For gradients that PyTorch itself has refused, for their number or their form."""
    scene = seen.scene(named=False)
    problem, summary = _problem_and_remedy(failure)
    result = _finding(failure.function, failure.node.site, problem, summary)
    result.severity = "error"
    result.trigger = innermost(scene.call.stack)
    result.events.append(call_event("failed", scene))
    result.why = "PyTorch hands each returned gradient to the argument in the same place."
    result.picture = faults.wrong_gradients(parameters.with_names(scene, seen), failure.node)
    return result


def _problem_and_remedy(failure: BadGradients) -> tuple[str, str]:
    function = failure.function
    argument = _argument(function, failure.position or 0)
    if failure.counts:
        wanted, given = failure.counts
        problem = f"returns {count(given, 'gradient')} for {count(wanted, 'argument')}"
        summary = f"Return {count(wanted, 'value')}, one for each argument of forward"
        if len(function.arguments) >= wanted:
            arguments = [f"`{name}`" for name in function.arguments[:wanted]]
            summary += f": {listing(arguments, most=12)}"
        summary += ". Where an argument needs no gradient, return None in its place."
    elif failure.shapes:
        wanted_shape, given_shape = failure.shapes
        problem = (
            f"returns a gradient of shape {given_shape} for {argument}, which has {wanted_shape}"
        )
        summary = (
            "Give each gradient the shape of its argument, and return them in the order of forward."
        )
    else:
        problem = f"returns a gradient that does not fit {argument}"
        summary = (
            "Return the gradients in the order of forward's arguments, with None for those that are"
            " no tensor."
        )
    return problem, summary


def mismatched(wrong: WrongGradient) -> Finding:
    """For a gradient that disagrees with a finite difference of the forward."""
    argument = _argument(wrong.function, wrong.argument)
    if wrong.given is None:
        problem = f"gives no gradient for {argument}, though the result depends on it"
    elif wrong.factor is not None:
        problem = f"gives {wrong.factor:.4g} times the right gradient for {argument}"
    else:
        problem = f"gives a gradient for {argument} that is off by {wrong.error:.0%}"
    summary = f"Correct the formula for {argument}. torch.autograd.gradcheck can test it."
    applied = innermost(wrong.stack)
    result = _finding(wrong.function, applied, problem, summary)
    result.trigger = applied
    result.figures = {"relative_error": wrong.error}
    result.why = (
        "On this run's inputs, along one direction, the forward has a slope of"
        f" {wrong.expected:.4g} and the backward gives {wrong.given or 0:.4g}."
    )
    return result


def _argument(function: CustomFunction, position: int) -> str:
    if position < len(function.arguments):
        return f"`{function.arguments[position]}`"
    return f"argument {position + 1}"


def _finding(function: CustomFunction, applied: Site | None, problem: str, summary: str) -> Finding:
    origin = function.returns[-1] if function.returns else None
    message = f"`{function.name}.backward` {problem}"
    result = Finding("wrong-backward", message, "warning", [function.name], origin)
    result.events = [event("applied", applied), event("returned", origin)]
    if len(function.returns) > 1:  # it is not known which of them was taken
        result.evidence = "inferred"
    effect = "All that comes before the Function then gets its true gradient."
    result.fixes = [Fix("correct-backward", summary, effect)]
    return result

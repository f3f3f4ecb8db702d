"""The same, different, or no verdict."""

import math

from gradsan.compare.judging import confounders, differences, hints
from gradsan.compare.judging.confounders import Confounder
from gradsan.compare.judging.differences import Step
from gradsan.compare.judging.divergence import Divergence
from gradsan.compare.judging.matching import Matching
from gradsan.model.comparison import SIDES, Comparison, Row
from gradsan.model.recording import Recording
from gradsan.model.words import count, dimensions, listing


def judge(first: Recording, second: Recording, matching: Matching) -> Comparison:
    steps = differences.steps(first, second, matching)
    comparison = _decide(first, second, matching, steps)
    comparison.rows = _rows(steps, matching)
    comparison.only_in_first = matching.only_in_first
    comparison.only_in_second = matching.only_in_second
    comparison.noise_is_measured = bool(first.noise or second.noise)
    comparison.notes += _notes(first, second, matching, comparison)
    return comparison


def _decide(
    first: Recording, second: Recording, matching: Matching, steps: list[Step]
) -> Comparison:
    last = differences.last_step(steps)
    if last or not matching.pairs:
        update = last.number if last else 1
        confounder = confounders.other_weights(first, second, matching, update)
        if confounder:
            return _no_verdict(confounder)
    if last and last.wide:
        return _different(last, steps, (first, second))
    if matching.uncompared and len(steps) == 1:
        return _no_verdict(confounders.unchecked_weights())
    comparison = _same_until(last, steps)
    if comparison.same:
        comparison.message += _reservations(first, second, matching)
    return comparison


def _no_verdict(confounder: Confounder, update: int | None = None) -> Comparison:
    comparison = Comparison(None, confounder.message, what=confounder.what)
    comparison.lines = confounder.lines
    comparison.hints = [confounder.advice]
    if update is None:
        return comparison
    comparison.message += f" in update {update}"
    if update > 1:
        comparison.updates = update - 1
        agreed = count(comparison.updates, "update")
        comparison.notes.append(f"Until then they are the same, over {agreed}.")
    return comparison


def _different(
    step: Step, steps: list[Step], recordings: tuple[Recording, Recording]
) -> Comparison:
    divergence = Divergence(step, (recordings[0].ranks, recordings[1].ranks))
    confounder = divergence.confounder()
    if confounder:
        return _no_verdict(confounder, step.number)
    comparison = Comparison(
        False, _message(divergence), update=step.number, what=divergence.what, updates=step.number
    )
    comparison.parameters = [gap.pair.name for gap in divergence.gaps]
    if divergence.ratio is not None:
        comparison.ratio = float(f"{divergence.ratio:.6g}")
    comparison.lines = divergence.lines()
    if comparison.lines:
        comparison.origin = comparison.lines[0].site
    earlier = steps[step.number - 2] if step.number > 1 else None
    comparison.hints = list(hints.hints(divergence, recordings, earlier))
    comparison.notes += _about_divergence(divergence)
    return comparison


def _about_divergence(divergence: Divergence) -> list[str]:
    notes = []
    first = divergence.step.first.loss
    second = divergence.step.second.loss
    if divergence.what == "loss" and first is not None and second is not None:
        notes.append(
            f"The loss of this update is {first:.7g} in the first run "
            f"and {second:.7g} in the second."
        )
    if divergence.traces is None and divergence.what != "update":
        why = f" ({divergence.trace_fault})" if divergence.trace_fault else ""
        notes.append(
            f"Ops could not be traced{why}, so other data or dropout masks are not ruled out."
        )
    return notes


def _message(divergence: Divergence) -> str:
    step = divergence.step
    if divergence.what == "update":
        return f"update {step.number} moves the weights differently, though its gradients agree"
    message = f"the gradients differ in update {step.number}"
    if divergence.what == "gradients":
        return f"{message}, though the loss agrees" if divergence.has_same_loss else message
    if step.first.loss is None or step.second.loss is None:
        return f"the forward pass and {message}"
    return f"the loss and {message}"


def _same_until(last: Step | None, steps: list[Step]) -> Comparison:
    if last:
        steps = steps[: last.number - 1]
    agreed = [step for step in steps if any(gap.size for gap in step.gradients)]
    if last and (not agreed or not last.is_blind):
        return _no_verdict(_obstacle(last), last.number)
    if not agreed:
        advice = "--updates looks further. `gradsan run` tells why a program does not learn."
        return _no_verdict(
            Confounder("no gradients", "no update of both runs applied a gradient", advice)
        )
    comparison = Comparison(
        True, f"gradients and updates agree over {count(len(agreed), 'update')}"
    )
    comparison.updates = agreed[-1].number
    if last:
        comparison.notes.append(
            f"From update {last.number} on, rounding alone drives the runs too far apart to tell."
        )
    comparison.notes += _about_scaled_loss(agreed[0])
    return comparison


def _reservations(first: Recording, second: Recording, matching: Matching) -> str:
    words = ""
    if matching.uncompared:
        words += f", apart from {count(matching.uncompared, 'weight')} that cannot be compared"
    if len(first.updates) != len(second.updates):
        shorter = "first" if len(first.updates) < len(second.updates) else "second"
        words += f"; then the {shorter} run ends, and the other goes on"
    return words


def _obstacle(step: Step) -> Confounder:
    if step.is_skipped:
        side = "second" if step.second.is_skipped else "first"
        message = f"only the {side} run's GradScaler skipped the step"
        return Confounder(
            "overflow", message, "Start it with a lower scale, as in GradScaler(init_scale=256)."
        )
    if not step.is_finite:
        return Confounder(
            "not finite", "both runs have gradients that are not finite", "Try `gradsan run --nan`."
        )
    advice = (
        "Compare in float32, and make sure that each program gives the same numbers "
        "each time that it runs."
    )
    return Confounder("noise", "rounding alone changes the gradients too much", advice)


def _about_scaled_loss(step: Step) -> list[str]:
    first = step.first.loss
    second = step.second.loss
    if not first or not second:
        return []
    if not math.isfinite(first + second) or math.isclose(first, second, rel_tol=0.1):
        return []
    is_rescaled = any(update.trace and update.trace.writes for update in (step.first, step.second))
    if not is_rescaled:
        return []
    return [
        f"The second run's loss is {hints.times_as_large(second / first)}. "
        "The gradients are compared as the optimizer gets them, after any clipping or dividing."
    ]


def _rows(steps: list[Step], matching: Matching) -> list[Row]:
    rows = {}
    for pair in matching.pairs + matching.lone:
        rows[pair] = Row(pair.name, [None] * len(steps), [None] * len(steps))
    for index, step in enumerate(steps):
        for gradient, change in zip(step.gradients, step.changes, strict=True):
            rows[gradient.pair].gradients[index] = gradient.relative()
            rows[change.pair].changes[index] = change.relative()
    return [row for row in rows.values() if any(row.gradients) or any(row.changes)]


def _notes(
    first: Recording, second: Recording, matching: Matching, comparison: Comparison
) -> list[str]:
    notes = []
    unmatched = matching.only_in_first, matching.only_in_second
    for side, recording, names in zip(SIDES, (first, second), unmatched, strict=True):
        if not set(names) <= set(comparison.parameters):
            shown = [f"`{name}` {dimensions(recording.weights[name].shape)}" for name in names]
            quoted = listing(shown, 5)
            notes.append(f"Not compared, since only the {side} run has them: {quoted}.")
    for side, recording in zip(SIDES, (first, second), strict=True):
        if comparison.same and not all(update.ranks_agree for update in recording.updates):
            notes.append(
                f"The ranks of the {side} run have different gradients. "
                "Only the first rank's are compared."
            )
    if first.without_dropout:
        notes.append("Dropout was switched off in both runs.")
    if first.torch != second.torch:
        notes.append(f"The first run has torch {first.torch}, and the second {second.torch}.")
    return notes

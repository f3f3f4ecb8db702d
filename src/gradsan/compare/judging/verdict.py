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
    last = differences.last_step(steps)
    can_differ = last or not matching.pairs
    if can_differ and (
        other_start := confounders.other_weights(
            first, second, matching, last.number if last else 1
        )
    ):
        comparison = _no_verdict(other_start)
    elif last and last.wide:
        comparison = _different(last, steps, (first, second))
    elif matching.uncompared and len(steps) == 1:
        comparison = _no_verdict(confounders.unchecked_weights())
    else:
        comparison = _same_until(last, steps)
        comparison.message += _reservations(first, second, matching) if comparison.same else ""
    comparison.rows = _rows(steps, matching)
    comparison.only_in_first = matching.only_in_first
    comparison.only_in_second = matching.only_in_second
    comparison.noise_is_measured = bool(first.noise or second.noise)
    comparison.notes += _notes(first, second, matching, comparison)
    return comparison


def _no_verdict(confounder: Confounder, update: int | None = None) -> Comparison:
    message = f"{confounder.message} in update {update}" if update else confounder.message
    comparison = Comparison(
        None, message, what=confounder.what, lines=confounder.lines, hints=[confounder.advice]
    )
    if update and update > 1:
        comparison.updates = update - 1
        comparison.notes.append(
            f"Until then they are the same, over {count(update - 1, 'update')}."
        )
    return comparison


def _different(
    step: Step, steps: list[Step], recordings: tuple[Recording, Recording]
) -> Comparison:
    found = Divergence(step, (recordings[0].ranks, recordings[1].ranks))
    if confounder := found.confounder():
        return _no_verdict(confounder, step.number)
    comparison = Comparison(
        False, _message(found), update=step.number, what=found.what, updates=step.number
    )
    comparison.parameters = [gap.pair.name for gap in found.gaps]
    comparison.ratio = found.ratio and float(f"{found.ratio:.6g}")
    comparison.lines = found.lines()
    comparison.origin = comparison.lines[0].site if comparison.lines else None
    earlier = steps[step.number - 2] if step.number > 1 else None
    comparison.hints = list(hints.hints(found, recordings, earlier))
    own, other = step.first.loss, step.second.loss
    if found.what == "loss" and own is not None and other is not None:
        comparison.notes.append(
            f"The loss of this update is {own:.7g} in the first run and {other:.7g} in the second."
        )
    fault = step.first.trace_fault or step.second.trace_fault
    if found.traces is None and found.what != "update":
        why = f" ({fault})" if fault else ""
        comparison.notes.append(
            f"Ops could not be traced{why}, so other data or dropout masks are not ruled out."
        )
    return comparison


def _message(found: Divergence) -> str:
    number, own, other = found.step.number, found.step.first.loss, found.step.second.loss
    if found.what == "update":
        return f"update {number} moves the weights differently, though its gradients agree"
    if found.what == "gradients":
        return f"the gradients differ in update {number}" + (
            ", though the loss agrees" if found.has_same_loss else ""
        )
    if own is None or other is None:
        return f"the forward pass and the gradients differ in update {number}"
    return f"the loss and the gradients differ in update {number}"


def _same_until(last: Step | None, steps: list[Step]) -> Comparison:
    agreed = [step for step in (steps[: last.number - 1] if last else steps) if not step.is_skipped]
    agreed = [step for step in agreed if any(gap.size for gap in step.gradients)]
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
        words += f"; then the {SIDES[len(first.updates) > len(second.updates)]} run ends, and the other goes on"
    return words


def _obstacle(step: Step) -> Confounder:
    if step.is_skipped:
        message = f"only the {SIDES[step.second.is_skipped]} run's GradScaler skipped the step"
        return Confounder(
            "overflow", message, "Start it with a lower scale, as in GradScaler(init_scale=256)."
        )
    if not step.is_finite:
        return Confounder(
            "not finite", "both runs have gradients that are not finite", "Try `gradsan run --nan`."
        )
    advice = "Compare in float32, and make sure that each program gives the same numbers each time that it runs."
    return Confounder("noise", "rounding alone changes the gradients too much", advice)


def _about_scaled_loss(step: Step) -> list[str]:
    own, other = step.first.loss, step.second.loss
    if (
        not (own and other)
        or not math.isfinite(own + other)
        or math.isclose(own, other, rel_tol=0.1)
    ):
        return []
    is_rescaled = any(update.trace and update.trace.writes for update in (step.first, step.second))
    if not is_rescaled:
        return []
    return [
        f"The second run's loss is {hints.times_as_large(other / own)}. "
        "The gradients are compared as the optimizer gets them, after any clipping or dividing."
    ]


def _rows(steps: list[Step], matching: Matching) -> list[Row]:
    rows = {
        pair: Row(pair.name, [None] * len(steps), [None] * len(steps))
        for pair in matching.pairs + matching.lone
    }
    for index, step in enumerate(steps):
        for gradient, change in zip(step.gradients, step.changes, strict=True):
            rows[gradient.pair].gradients[index] = gradient.relative()
            rows[change.pair].changes[index] = change.relative()
    return [row for row in rows.values() if any(row.gradients) or any(row.changes)]


def _notes(
    first: Recording, second: Recording, matching: Matching, comparison: Comparison
) -> list[str]:
    notes = []
    for side, names in zip(SIDES, (matching.only_in_first, matching.only_in_second), strict=True):
        if names and not set(names) <= set(comparison.parameters):
            shapes = (first if side == "first" else second).weights
            quoted = listing((f"`{name}` {dimensions(shapes[name].shape)}" for name in names), 5)
            notes.append(f"Not compared, since only the {side} run has them: {quoted}.")
    for side, recording in zip(SIDES, (first, second), strict=True):
        if comparison.same and not all(update.ranks_agree for update in recording.updates):
            notes.append(
                f"The ranks of the {side} run have different gradients. Only the first rank's are compared."
            )
    if first.without_dropout:
        notes.append("Dropout was switched off in both runs.")
    if first.torch != second.torch:
        notes.append(f"The first run has torch {first.torch}, and the second {second.torch}.")
    return notes

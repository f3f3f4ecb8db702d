"""How two updates differ, where the numbers show it, and the usual cause of that."""

import math
from collections.abc import Iterator

from gradsan.compare.judging import confounders, vectors
from gradsan.compare.judging.differences import Gap, Step
from gradsan.compare.judging.divergence import Divergence
from gradsan.model.comparison import SIDES
from gradsan.model.recording import Recording, Update
from gradsan.model.words import listing

_NEAR = 0.03
_MOST_SIZES_SHOWN = 8
_MOST_SETTINGS_SHOWN = 4


def hints(
    divergence: Divergence, recordings: tuple[Recording, Recording], earlier: Step | None
) -> Iterator[str]:
    yield from _not_finite(divergence)
    yield from _without_gradient(divergence, recordings)
    if divergence.what == "update":
        yield from _about_optimizers(divergence)
        return
    if divergence.ratio:
        yield _about_factor(divergence, divergence.ratio)
    yield from _one_sided_dropout(divergence)
    yield from _mean_of_means(divergence)
    yield from _not_cleared(divergence, earlier)
    for side, update in zip(SIDES, divergence.updates, strict=True):
        if not update.ranks_agree:
            yield (
                f"The ranks of the {side} run have different gradients, so these are not averaged. "
                "Is the model called through its DDP wrapper, and is the last backward outside "
                "no_sync()?"
            )
        if update.changes_when_compiled:
            yield f"The {side} run gets other gradients with torch.compile than without it."


def _names(gaps: list[Gap]) -> str:
    return listing(f"`{gap.pair.name}`" for gap in gaps)


def _not_finite(divergence: Divergence) -> Iterator[str]:
    for side in SIDES:
        gaps = [gap for gap in divergence.gaps if not vectors.is_finite(gap.sketch_of(side))]
        if gaps:
            yield (
                f"The {side} run has NaN or infinity for {_names(gaps)}. "
                "`gradsan run --nan` finds the op."
            )


def _without_gradient(
    divergence: Divergence, recordings: tuple[Recording, Recording]
) -> Iterator[str]:
    for side, recording, update in zip(SIDES, recordings, divergence.updates, strict=True):
        gaps = [gap for gap in divergence.gaps if not vectors.norm(gap.sketch_of(side))]
        if not gaps:
            continue
        names = [gap.pair.name_in(side) for gap in gaps]
        weights = _names(gaps)
        if not any(names):
            fact = f"no gradient reaches {weights}, or it has no such weight."
        elif divergence.what == "update":
            fact = f"the update leaves {weights} unchanged."
            if not any(_settings(update, name) for name in names):
                fact += " No optimizer holds it."
        elif all(names) and all(recording.weights[name].is_frozen for name in names):
            fact = f"no gradient reaches {weights}: requires_grad is False."
        elif all(name in update.weights for name in names):
            fact = f"no gradient reaches {weights}."
        else:
            fact = f"this update applies no gradient to {weights}."
        yield f"In the {side} run, {fact}"


def times_as_large(ratio: float) -> str:
    if math.isclose(ratio, 0.5, rel_tol=1e-3):
        return "half as large"
    # Enough digits to tell the ratio from both 0 and 1.
    distance = 1.0 if ratio == 1 else min(abs(ratio), abs(ratio - 1))
    digits = max(1, 1 - math.floor(math.log10(distance)))
    number = f"{ratio:.{digits}f}".rstrip("0")
    if number.endswith("."):
        number += "0"
    return f"{number} times as large"


def _about_factor(divergence: Divergence, ratio: float) -> str:
    which = "gradients" if divergence.is_everywhere else "gradients of these weights"
    fact = f"The second run's {which} are {times_as_large(ratio)}"
    sides = zip(SIDES, divergence.updates, divergence.ranks, (1 / ratio, ratio), strict=True)
    for side, update, ranks, factor in sides:
        cause = _cause_of_factor(side, update, ranks, factor)
        if cause:
            return fact + cause
    loss_ratio = divergence.loss_ratio
    if divergence.what == "loss" and loss_ratio and math.isclose(loss_ratio, ratio, rel_tol=1e-3):
        return (
            f"{fact}, and so is its loss. "
            "Is one a sum and the other a mean, or is it divided by another number?"
        )
    return f"{fact}."


def _cause_of_factor(side: str, update: Update, ranks: int, factor: float) -> str | None:
    """The end of a sentence about why this side's gradients are `factor` times the other's."""

    def is_near(number: float) -> bool:
        return math.isclose(factor, number, rel_tol=_NEAR)

    parts = update.calls
    if ranks > 1 and is_near(1 / ranks):
        return (
            f", and the {side} has {ranks} ranks. DDP averages the gradients over them: "
            "is the loss a sum, or divided by the number of ranks too, "
            "or does all_gather() drop a part?"
        )
    if parts > 1:
        accumulation = f"The {side} accumulates {parts}."
        if is_near(parts):
            return f": is the loss divided by the number of parts? {accumulation}"
        if is_near(1 / parts):
            return f": is the loss a sum, or divided by more than its parts? {accumulation}"
    if ranks > 1 and is_near(ranks):
        return f": are the {side}'s gradients added up over its {ranks} ranks, and not averaged?"
    has_scaler = update.loss_factor > ranks
    if not has_scaler:
        return None
    if factor < 1 and update.trace and update.trace.writes:
        return f". Does the {side} clip them before scaler.unscale_(), while they are still scaled?"
    if is_near(update.loss_factor / ranks):
        return f", by the factor of the {side}'s GradScaler. Does it call scaler.step(optimizer)?"
    return None


def _one_sided_dropout(divergence: Divergence) -> Iterator[str]:
    if divergence.traces is None:
        return
    masks = dict(zip(SIDES, map(confounders.masks, divergence.traces), strict=True))
    for side, other in (SIDES, SIDES[::-1]):
        if masks[side] and not masks[other]:
            yield (
                f"Only the {side} run has dropout at work. Is model.train() missing in the {other}?"
            )


def _mean_of_means(divergence: Divergence) -> Iterator[str]:
    suspects = {culprit.side for culprit in divergence.culprits if culprit.op.is_scalar}
    for side, strayed in zip(SIDES, divergence.strayed, strict=True):
        uneven = [op for op in strayed if len(set(op.part_sizes)) > 1]
        if not uneven or side not in suspects:
            continue
        sizes = uneven[0].part_sizes
        shown = ", ".join(f"{size:g}" for size in sizes[:_MOST_SIZES_SHOWN])
        if len(sizes) > _MOST_SIZES_SHOWN:
            shown += ", ..."
        yield (
            f"The {side} run takes a mean of means over parts of unequal size ({shown}), so an "
            "item in a small part counts for more. Add up each part's losses, and divide by the "
            "number of items in all parts."
        )


def _not_cleared(divergence: Divergence, earlier: Step | None) -> Iterator[str]:
    if earlier is None or not earlier.gradients:
        return
    before = {gap.pair: gap.first for gap in earlier.gradients}
    if not all(gap.pair in before for gap in divergence.gaps):
        return
    for side, other in (SIDES, SIDES[::-1]):
        unexplained = []
        for gap in divergence.gaps:
            accumulated = vectors.plus(gap.sketch_of(other), before[gap.pair])
            unexplained.append(vectors.distance(gap.sketch_of(side), accumulated) / gap.distance)
        if all(share < _NEAR for share in unexplained):
            yield (
                f"The {side} run's gradients still hold those of the update before: "
                "is zero_grad() missing?"
            )


def _about_optimizers(divergence: Divergence) -> Iterator[str]:
    if divergence.ratio:
        size = times_as_large(divergence.ratio)
        yield f"The gradients agree, and the second run's update is {size}."
    sentences = []
    for gap in divergence.gaps:
        first = _settings(divergence.step.first, gap.pair.first)
        second = _settings(divergence.step.second, gap.pair.second)
        if not first or not second:
            continue
        for name in ["optimizer", *sorted(first.keys() & second.keys())]:
            if first[name] != second[name]:
                sentences.append(
                    f"`{name}` is {first[name]} in the first run and {second[name]} in the second."
                )
    yield from list(dict.fromkeys(sentences))[:_MOST_SETTINGS_SHOWN]


def _settings(update: Update, weight: str) -> dict[str, str]:
    """Empty if no optimizer holds the weight."""
    entry = update.weights.get(weight)
    if entry is None or entry.group is None:
        return {}
    return update.groups[entry.group]

"""How two updates differ, where the numbers show it, and the usual cause of that."""

import math
from collections.abc import Iterator

from gradsan.compare.judging import confounders, vectors
from gradsan.compare.judging.differences import Gap, Step
from gradsan.compare.judging.divergence import Divergence
from gradsan.model.comparison import SIDES
from gradsan.model.recording import Recording
from gradsan.model.words import listing

_NEAR = 0.03


def hints(
    found: Divergence, recordings: tuple[Recording, Recording], earlier: Step | None
) -> Iterator[str]:
    yield from _not_finite(found)
    yield from _without_gradient(found, recordings)
    if found.what == "update":
        yield from _about_optimizers(found)
        return
    if found.ratio:
        yield _about_factor(found, found.ratio)
    yield from _one_sided_dropout(found)
    yield from _mean_of_means(found)
    yield from _not_cleared(found, earlier)
    for side, update in zip(SIDES, found.updates, strict=True):
        if not update.ranks_agree:
            yield (
                f"The ranks of the {side} run have different gradients, so these are not averaged. "
                "Is the model called through its DDP wrapper, and is the last backward outside no_sync()?"
            )
        if update.changes_when_compiled:
            yield f"The {side} run gets other gradients with torch.compile than without it."


def _names(gaps: list[Gap]) -> str:
    return listing(f"`{gap.pair.name}`" for gap in gaps)


def _not_finite(found: Divergence) -> Iterator[str]:
    for side in SIDES:
        if gaps := [
            gap for gap in found.gaps if not math.isfinite(vectors.norm(getattr(gap, side)))
        ]:
            yield f"The {side} run has NaN or infinity for {_names(gaps)}. `gradsan run --nan` finds the op."


def _without_gradient(found: Divergence, recordings: tuple[Recording, Recording]) -> Iterator[str]:
    for side, recording, update in zip(SIDES, recordings, found.updates, strict=True):
        lacking = [gap for gap in found.gaps if not vectors.norm(getattr(gap, side))]
        if not lacking:
            continue
        names = [getattr(gap.pair, side) for gap in lacking]
        if not any(names):
            yield f"In the {side} run, no gradient reaches {_names(lacking)}, or it has no such weight."
        elif found.what == "update":
            has_optimizer = any(
                name in update.weights and update.weights[name].group is not None for name in names
            )
            reason = "" if has_optimizer else " No optimizer holds it."
            yield f"In the {side} run, the update leaves {_names(lacking)} unchanged.{reason}"
        elif all(name and recording.weights[name].is_frozen for name in names):
            yield f"In the {side} run, no gradient reaches {_names(lacking)}: requires_grad is False."
        elif all(name in update.weights for name in names):
            yield f"In the {side} run, no gradient reaches {_names(lacking)}."
        else:
            yield f"In the {side} run, this update applies no gradient to {_names(lacking)}."


def times_as_large(ratio: float) -> str:
    if math.isclose(ratio, 0.5, rel_tol=1e-3):
        return "half as large"
    digits = max(1, 1 - math.floor(math.log10(min(abs(ratio), abs(ratio - 1) or 1))))
    number = f"{ratio:.{digits}f}".rstrip("0")
    return f"{number}{'0' if number.endswith('.') else ''} times as large"


def _about_factor(found: Divergence, ratio: float) -> str:
    which = "gradients" if found.is_everywhere else "gradients of these weights"
    fact = f"The second run's {which} are {times_as_large(ratio)}"
    for side, update, ranks, factor in zip(
        SIDES, found.updates, found.ranks, (1 / ratio, ratio), strict=True
    ):
        parts = update.calls
        if ranks > 1 and math.isclose(factor, 1 / ranks, rel_tol=_NEAR):
            return (
                f"{fact}, and the {side} has {ranks} ranks. DDP averages the gradients over them: "
                "is the loss a sum, or divided by the number of ranks too, or does all_gather() drop a part?"
            )
        if parts > 1 and math.isclose(factor, parts, rel_tol=_NEAR):
            return f"{fact}: is the loss divided by the number of parts? The {side} accumulates {parts}."
        if parts > 1 and math.isclose(factor, 1 / parts, rel_tol=_NEAR):
            return f"{fact}: is the loss a sum, or divided by more than its parts? The {side} accumulates {parts}."
        if ranks > 1 and math.isclose(factor, ranks, rel_tol=_NEAR):
            return f"{fact}: are the {side}'s gradients added up over its {ranks} ranks, and not averaged?"
        if update.loss_factor > ranks and factor < 1 and update.trace and update.trace.writes:
            return f"{fact}. Does the {side} clip them before scaler.unscale_(), while they are still scaled?"
        if update.loss_factor > ranks and math.isclose(
            factor, update.loss_factor / ranks, rel_tol=_NEAR
        ):
            return f"{fact}, by the factor of the {side}'s GradScaler. Does it call scaler.step(optimizer)?"
    if (
        found.what == "loss"
        and found.loss_ratio
        and math.isclose(found.loss_ratio, ratio, rel_tol=1e-3)
    ):
        return f"{fact}, and so is its loss. Is one a sum and the other a mean, or is it divided by another number?"
    return f"{fact}."


def _one_sided_dropout(found: Divergence) -> Iterator[str]:
    own, other = (
        (bool(confounders.masks(trace)) for trace in found.traces)
        if found.traces
        else (False, False)
    )
    if own != other:
        yield f"Only the {SIDES[other]} run has dropout at work. Is model.train() missing in the {SIDES[own]}?"


def _mean_of_means(found: Divergence) -> Iterator[str]:
    for side, strayed in zip(SIDES, found.strayed, strict=True):
        is_culprit = any(own_side == side and op.is_scalar for own_side, op in found.culprits)
        sizes = next((op.part_sizes for op in strayed if len(set(op.part_sizes)) > 1), None)
        if sizes and is_culprit:
            shown = ", ".join(f"{size:g}" for size in sizes[:8]) + (
                ", ..." if len(sizes) > 8 else ""
            )
            yield (
                f"The {side} run takes a mean of means over parts of unequal size ({shown}), so an item in a small "
                "part counts for more. Add up each part's losses, and divide by the number of items in all parts."
            )


def _not_cleared(found: Divergence, earlier: Step | None) -> Iterator[str]:
    before = {gap.pair: gap.first for gap in earlier.gradients} if earlier else {}
    if not before or not all(gap.pair in before for gap in found.gaps):
        return
    for side, other in (SIDES, SIDES[::-1]):
        rests = [
            vectors.distance(
                getattr(gap, side), vectors.plus(getattr(gap, other), before[gap.pair])
            )
            / gap.distance
            for gap in found.gaps
        ]
        if all(rest < _NEAR for rest in rests):
            yield f"The {side} run's gradients still hold those of the update before: is zero_grad() missing?"


def _about_optimizers(found: Divergence) -> Iterator[str]:
    if found.ratio:
        yield f"The gradients agree, and the second run's update is {times_as_large(found.ratio)}."
    sentences = []
    for gap in found.gaps:
        own, other = (_settings(found, side, gap) for side in SIDES)
        names = ["optimizer"] if own.get("optimizer") != other.get("optimizer") else []
        for name in [*names, *sorted(own.keys() & other.keys())]:
            if own and other and own[name] != other[name]:
                sentences.append(
                    f"`{name}` is {own[name]} in the first run and {other[name]} in the second."
                )
    yield from list(dict.fromkeys(sentences))[:4]


def _settings(found: Divergence, side: str, gap: Gap) -> dict[str, str]:
    update = found.updates[SIDES.index(side)]
    entry = update.weights.get(getattr(gap.pair, side))
    return {} if entry is None or entry.group is None else update.groups[entry.group]

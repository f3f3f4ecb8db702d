"""What a table of gradients shows: where they vanish or explode, and which layers do not learn."""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from gradsan.model.gradients import FROZEN, NOT_FINITE, UNUSED, Gradients, Layer, Sample
from gradsan.model.words import count, listing

_FAR = 1e3
"""The layers of a healthy model often differ a hundredfold."""
_FAR_FOR_A_BRANCH = 1e6
"""For a layer beside the main path. Attention's queries and keys start out very weak."""
ComesBy = Callable[[Layer, Layer], bool]
"""Whether the gradient of a layer comes by a later one."""


class Problem(NamedTuple):
    summary: str
    sentence: str


class Fall(NamedTuple):
    """A layer, and the one after it that has the largest gradient."""

    layer: Layer
    peak: Layer
    unexplained: float
    """The ratio of their gradients, less what the layers' sizes and small weights account for."""


def conclude(gradients: Gradients, comes_by: ComesBy) -> None:
    """Marks the rows, and sets the conclusions."""
    rows = gradients.rows
    measured = [row for row in rows if row.norm is not None]
    falls = _falls(measured, comes_by)
    problems = [
        *_not_finite(rows),
        *_growing(gradients.samples),
        *_exploding(measured, comes_by),
        *_vanishing(measured, falls),
        *_unreached(gradients),
        *_stuck(rows),
    ]
    if problems:
        gradients.problem = problems[0].summary
        gradients.conclusions = [problem.sentence for problem in problems]
    else:
        gradients.problem = ""
        gradients.conclusions = [_nothing_stands_out(rows, falls)]


def _nothing_stands_out(rows: list[Layer], falls: list[Fall]) -> str:
    norms = [row.norm for row in rows if row.norm is not None]
    if not rows:
        return "No layer was found that the backward calls train."
    if not norms:
        return "No layer has a gradient."
    if len(norms) == 1:
        sentence = f"One layer has a gradient, with a norm of {norms[0]:.2g}."
    else:
        sentence = (
            f"Nothing stands out: {len(norms):,} layers have gradients,"
            f" with norms from {min(norms):.2g} to {max(norms):.2g}."
        )
    if any(fall.unexplained < _FAR <= _ratio(fall.peak, fall.layer) for fall in falls):
        sentence += (
            " Some are small because a later layer has small weights, as after starting at zero."
        )
    unused = [row for row in rows if row.reason == UNUSED]
    if unused:
        sentence += f" The loss does not use {_names(unused)}."
    return sentence


def _not_finite(rows: list[Layer]) -> Iterator[Problem]:
    nonfinite = [row for row in rows if row.reason == NOT_FINITE]
    if nonfinite:
        sentence = (
            f"The gradient is NaN or infinite in {_names(nonfinite)}."
            " `gradsan run --nan` finds the first such op."
        )
        yield Problem("the gradient is not finite", sentence)


def _growing(samples: list[Sample]) -> Iterator[Problem]:
    """Only layers with a gradient from the start count, since unfreezing others is no explosion."""
    finite = [sample for sample in samples if sample.norms]
    if len(finite) < 3:
        return
    # A student that starts as a copy of its teacher has next to no gradient in its first step.
    first = max(finite[:2], key=lambda sample: math.hypot(*sample.norms.values()))
    last = finite[-1]
    before = math.hypot(*first.norms.values())
    after = math.hypot(*(last.norms.get(name, 0) for name in first.norms))
    if before and after >= _FAR * before:
        sentence = (
            "The gradient explodes as training goes on: its norm grew"
            f" from {before:.2g} in step {first.step} to {after:.2g} in step {last.step}."
        )
        yield Problem("the gradient explodes", sentence)


def _later(rows: list[Layer], position: int, comes_by: ComesBy) -> list[Layer]:
    return [later for later in rows[position + 1 :] if comes_by(rows[position], later)]


def _exploding(rows: list[Layer], comes_by: ComesBy) -> Iterator[Problem]:
    """The yardstick is the largest gradient near the loss, since any one layer's may be small."""
    near_loss = max(len(rows) // 4, 2)
    large: list[tuple[Layer, Layer]] = []
    for position, row in enumerate(rows):
        later = _later(rows, position, comes_by)
        reference = max(later[-near_loss:], key=_norm) if len(later) >= 2 else row
        if _norm(reference) and _ratio(row, reference) >= _FAR:
            large.append((row, reference))
    if not large:
        return
    nearest, reference = large[-1]
    nearest.mark = f"explodes here: {_times(nearest, reference)} larger than at {reference.name}"
    largest, reference = max(large, key=lambda pair: _norm(pair[0]))
    layers = _names([row for row, _ in large])
    sentence = (
        f"The gradient explodes on its way to the input, in {layers}. At layer `{largest.name}`"
        f" it is {_times(largest, reference)} larger than at `{reference.name}`."
    )
    yield Problem("the gradient explodes", sentence)


def _vanishing(rows: list[Layer], falls: list[Fall]) -> Iterator[Problem]:
    if rows and not any(row.norm for row in rows):
        yield Problem("the gradient is zero", "The gradient is exactly zero in every layer.")
        return
    faint = list(takewhile(lambda fall: fall.unexplained >= _FAR, falls))
    if faint:
        faint[-1].layer.mark = f"vanishes here: {_smallness(faint[-1])}"
        yield Problem(
            "the gradient vanishes", _faint_sentence("on its way to the input, in", faint)
        )
    branches = [fall for fall in falls[len(faint) :] if fall.unexplained >= _FAR_FOR_A_BRANCH]
    if branches:
        for fall in branches:
            fall.layer.mark = f"vanishes: {_smallness(fall)}"
        yield Problem("the gradient vanishes", _faint_sentence("in", branches))


def _falls(rows: list[Layer], comes_by: ComesBy) -> list[Fall]:
    """A layer that starts at zero, as LoRA's second matrix does, passes little gradient on."""
    falls: list[Fall] = []
    for position, row in enumerate(rows):
        later = _later(rows, position, comes_by)
        peak = max([*reversed(later), row], key=_norm)
        sizes = [each.weight_size for each in later if each.norm and each.weight_size is not None]
        least_weight = min(sizes, default=math.inf)
        unexplained = _ratio(peak, row)
        if row.weight_size and least_weight < row.weight_size:
            unexplained = unexplained * least_weight / row.weight_size if least_weight else 0
        falls.append(Fall(row, peak, unexplained))
    return falls


def _faint_sentence(where: str, falls: list[Fall]) -> str:
    worst = min(falls, key=lambda fall: _norm(fall.layer))
    sentence = f"The gradient vanishes {where} {_names([fall.layer for fall in falls])}."
    if not worst.layer.norm:
        return f"{sentence} At layer `{worst.layer.name}` it is exactly zero."
    times = _times(worst.peak, worst.layer)
    comparison = f"{times} smaller than at `{worst.peak.name}`"
    return f"{sentence} At layer `{worst.layer.name}` it is {comparison}."


def _smallness(fall: Fall) -> str:
    if not fall.layer.norm:
        return "exactly zero"
    return f"{_times(fall.peak, fall.layer)} smaller than at {fall.peak.name}"


def _unreached(gradients: Gradients) -> Iterator[Problem]:
    """A generator may be waiting for its turn, and a target network is not meant to learn."""
    reached = {name for sample in gradients.samples for name in sample.norms}
    by_reason: dict[str, list[Layer]] = {}
    for row in gradients.rows:
        if row.name in reached or row.in_optimizer is False:
            continue
        if row.reason not in ("", FROZEN, UNUSED, NOT_FINITE):
            by_reason.setdefault(row.reason, []).append(row)
    for reason, rows in by_reason.items():
        summary = f"no gradient reaches {count(len(rows), 'layer')}"
        yield Problem(summary, f"No gradient reaches {_names(rows)}: {reason}.")


def _stuck(rows: list[Layer]) -> Iterator[Problem]:
    by_reason: dict[str, list[Layer]] = {}
    for row in rows:
        if row.stuck:
            by_reason.setdefault(row.stuck, []).append(row)
    summary = f"{count(sum(map(len, by_reason.values())), 'layer')} did not move"
    for reason, alike in by_reason.items():
        yield Problem(summary, f"{_names(alike)} had a gradient, but did not move: {reason}.")


def _norm(row: Layer) -> float:
    return row.norm or 0.0


def _ratio(large: Layer, small: Layer) -> float:
    """A layer with few values has a small norm, so single values have to differ as much."""
    if not small.norm:
        return math.inf if large.norm else 1.0
    return _norm(large) / small.norm * min(1.0, math.sqrt(small.values / large.values))


def _times(large: Layer, small: Layer) -> str:
    ratio = _norm(large) / _norm(small)
    if ratio >= 1e7:
        return f"{ratio:.0e} times"
    rounded = float(f"{ratio:.2g}")
    return f"{rounded:,.0f} times"


def _names(rows: list[Layer]) -> str:
    names = [f"`{row.name}`" for row in rows]
    if len(names) <= 2:
        return listing(names)
    return f"{len(names):,} layers from {names[0]} to {names[-1]}"

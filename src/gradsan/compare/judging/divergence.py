"""The first update that differs: in what, by which factor, and from which line on."""

import math
from functools import cached_property
from statistics import median
from typing import NamedTuple

from gradsan.compare.judging import confounders, origin, vectors
from gradsan.compare.judging.confounders import Confounder
from gradsan.compare.judging.differences import Gap, Step
from gradsan.model.comparison import SIDES, Line
from gradsan.model.recording import FLOAT32, Op, SourceLine, Trace

_SAME_LOSS = 8 * FLOAT32
_UNEXPLAINED = 0.02
"""A factor explains a difference if it leaves no more than this share of it."""
_WIDEST_FOR_OPS = 0.05


class Culprit(NamedTuple):
    side: str
    op: Op


class Divergence:
    def __init__(self, step: Step, ranks: tuple[int, int]) -> None:
        self.step = step
        self.ranks = ranks
        self.gaps = step.wide
        self.updates = step.first, step.second
        self.trace_fault = step.first.trace_fault or step.second.trace_fault
        self.traces: tuple[Trace, Trace] | None = None
        if step.first.trace and step.second.trace and not self.trace_fault:
            self.traces = step.first.trace, step.second.trace

    @cached_property
    def ratio(self) -> float | None:
        """The factor from the first run's values to the second's, if one explains every gap."""
        if not self.gaps:
            return None
        for gap in self.gaps:
            if not vectors.norm(gap.first) or not vectors.norm(gap.second):
                return None
        widest = max(self.gaps, key=lambda gap: gap.distance / gap.allowed)
        ratio = vectors.dot(widest.first, widest.second) / vectors.dot(widest.first, widest.first)
        if math.isfinite(ratio) and all(_is_explained(gap, ratio) for gap in self.gaps):
            return ratio
        return None

    @property
    def is_everywhere(self) -> bool:
        """Whether all weights differ that have anything to compare."""
        gaps = self.step.changes if self.step.has_same_gradients else self.step.gradients
        return all(gap.is_wide for gap in gaps if gap.allowed < gap.size / 2)

    @property
    def loss_ratio(self) -> float | None:
        if not self.step.first.loss or self.step.second.loss is None:
            return None
        return self.step.second.loss / self.step.first.loss

    @cached_property
    def has_same_loss(self) -> bool:
        """Also if one program sums its parts or ranks, and divides the gradients later."""
        if self.loss_ratio is None:
            return self.step.first.loss == self.step.second.loss == 0
        if self.ratio and math.isclose(self.ratio, self.loss_ratio, rel_tol=self.tolerance):
            return math.isclose(self.loss_ratio, 1, rel_tol=_SAME_LOSS)
        counts = {*self.ranks, self.step.first.calls, self.step.second.calls} - {0}
        factors = {1.0, *counts, *(1 / number for number in counts)}
        return any(math.isclose(self.loss_ratio, factor, rel_tol=_SAME_LOSS) for factor in factors)

    @cached_property
    def what(self) -> str:
        if self.step.has_same_gradients:
            return "update"
        if self.has_same_loss:
            return "gradients"
        ratio = self.loss_ratio
        is_apart = ratio is not None and not math.isclose(ratio, 1, rel_tol=self.tolerance)
        if is_apart or any(self.strayed):
            return "loss"
        return "gradients"

    @cached_property
    def _tolerances(self) -> list[float]:
        finite = filter(math.isfinite, self.step.relative_tolerances)
        return [min(share, _WIDEST_FOR_OPS) for share in finite] or [_WIDEST_FOR_OPS]

    @property
    def tolerance(self) -> float:
        """The tolerance for the forward pass, which is the tightest of any gradient.

        The forward pass is smooth, as the last layer's gradient is. Others jump with each ReLU.
        """
        return min(self._tolerances)

    @property
    def _full_traces(self) -> tuple[Trace, Trace] | None:
        if self.traces and all(trace.has_results for trace in self.traces):
            return self.traces
        return None

    @property
    def _forward_passes_agree(self) -> bool:
        return self.has_same_loss or self.step.has_same_gradients

    @cached_property
    def strayed(self) -> tuple[list[Op], list[Op]]:
        """The ops of each forward pass whose results the other never comes back to."""
        if self._full_traces is None or self._forward_passes_agree:
            return [], []
        first, second = self._full_traces
        in_first = origin.strayed_forward(first.ops, second.ops, self.tolerance)
        in_second = origin.strayed_forward(second.ops, first.ops, self.tolerance)
        return in_first, in_second

    def confounder(self) -> Confounder | None:
        """If the losses agree, or one factor is all that differs, both saw the same data."""
        if self.traces is None or self._forward_passes_agree or self.ratio:
            return None
        if self._full_traces:
            in_first, in_second = self.strayed
        else:
            in_first = self.traces[0].ops
            in_second = self.traces[1].ops
        return (
            confounders.other_data(in_first, in_second, self.traces, self.step.precision)
            or confounders.other_draws(self.traces, self.step.precision)
            or confounders.compiled_draws(self.updates)
        )

    @cached_property
    def culprits(self) -> list[Culprit]:
        """The op at which each side parts from the other, the more telling one first."""
        if self._full_traces is None:
            return []
        if any(update.changes_when_compiled for update in self.updates):
            return []
        if self.what == "loss":
            return self._forward_culprits(self._full_traces)
        if self.what == "gradients":
            return self._backward_culprits(*self._full_traces)
        return []

    def _forward_culprits(self, traces: tuple[Trace, Trace]) -> list[Culprit]:
        is_padded_otherwise = confounders.is_padded_otherwise(traces)
        culprits = []
        for side, ops in zip(SIDES, self.strayed, strict=True):
            if is_padded_otherwise:
                ops = [op for op in ops if op.is_scalar]
            if ops:
                culprits.append(Culprit(side, ops[0]))
        if not culprits:
            # Each op is right for its part of the batch, so the parts are weighted wrongly.
            for side, trace in zip(SIDES, traces, strict=True):
                if trace.ops:
                    culprits.append(Culprit(side, trace.ops[-1]))
        return culprits[::-1]

    def _backward_culprits(self, first: Trace, second: Trace) -> list[Culprit]:
        factor = self.step.second.loss_factor / self.step.first.loss_factor
        if self.loss_ratio:
            factor *= self.loss_ratio
        tolerance = median(self._tolerances)
        searches = {
            "second": origin.BackwardSearch(second.ops, first.ops, tolerance, 1 / factor),
            "first": origin.BackwardSearch(first.ops, second.ops, tolerance, factor),
        }
        culprits = []
        for side, search in searches.items():
            op = search.culprit(self._differing_weights(side))
            if op:
                culprits.append(Culprit(side, op))
        if not culprits and not self.is_everywhere and not self.odd_write:
            for side, search in searches.items():
                op = search.user_of(self._differing_weights(side))
                if op:
                    culprits.append(Culprit(side, op))
        return sorted(culprits, key=lambda culprit: not origin.is_unusual(culprit.op))

    def _differing_weights(self, side: str) -> set[str]:
        return {gap.pair.name_in(side) for gap in self.gaps}

    @cached_property
    def odd_write(self) -> tuple[str, SourceLine] | None:
        """A line that changes gradients after backward, and that the other program lacks."""
        if self.traces is None:
            return None
        first, second = self.traces
        for side, trace, other in (("second", second, first), ("first", first, second)):
            other_lines = {place.source for place in other.writes}
            for place in trace.writes:
                if place.source not in other_lines:
                    return side, place
        return None

    def lines(self) -> list[Line]:
        if self.culprits:
            return [self._line_of(culprit) for culprit in self.culprits]
        if self.what == "update":
            places = [("second", self.step.second.place), ("first", self.step.first.place)]
            return [Line(side, place.site, place.source) for side, place in places if place]
        write = self._suspect_write()
        if write and self.what == "gradients":
            side, place = write
            return [Line(side, place.site, place.source, "it changes the gradients after backward")]
        return []

    def _suspect_write(self) -> tuple[str, SourceLine] | None:
        if self.odd_write:
            return self.odd_write
        if self._full_traces and self._full_traces[1].writes:
            return "second", self._full_traces[1].writes[0]
        return None

    def _line_of(self, culprit: Culprit) -> Line:
        place = culprit.op.place
        return Line(culprit.side, place.site, place.source, self._remark(culprit.op))

    def _remark(self, op: Op) -> str:
        name = op.name.strip("_")
        where = f"{name} in `{op.module}`" if op.module else name
        if self.what == "loss":
            return f"the result of {where}"
        return f"{where} lets no gradient through" if op.is_cut else f"the backward of {where}"


def _is_explained(gap: Gap, ratio: float) -> bool:
    rest = vectors.distance(vectors.times(gap.first, ratio), gap.second)
    rounding = gap.allowed * max(abs(ratio), 1)
    negligible = _UNEXPLAINED * min(gap.distance, vectors.norm(gap.second))
    return rest <= max(rounding, negligible)

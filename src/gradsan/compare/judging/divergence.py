"""The first update that differs, looked at closely: in what it differs, by which factor, and from which line on."""

import math
from functools import cached_property
from statistics import median

from gradsan.compare.judging import confounders, origin, vectors
from gradsan.compare.judging.confounders import Confounder
from gradsan.compare.judging.differences import Gap, Step
from gradsan.model.comparison import SIDES, Line
from gradsan.model.recording import FLOAT32, Op, Place, Trace

_SAME_LOSS = 8 * FLOAT32
_UNEXPLAINED = 0.02
"""A factor explains a difference if it leaves no more than this share of it."""
_WIDEST_FOR_OPS = 0.05


class Divergence:
    def __init__(self, step: Step, ranks: tuple[int, int]) -> None:
        self.step = step
        self.ranks = ranks
        self.gaps = step.wide
        self.updates = step.first, step.second
        self.precision = max(step.first.precision, step.second.precision)
        own, other = step.first.trace, step.second.trace
        has_failed = step.first.trace_fault or step.second.trace_fault
        self.traces = (own, other) if own and other and not has_failed else None

    @cached_property
    def ratio(self) -> float | None:
        gaps = [gap for gap in self.gaps if vectors.norm(gap.first) and vectors.norm(gap.second)]
        if not gaps or len(gaps) < len(self.gaps):
            return None
        largest = max(gaps, key=lambda gap: gap.distance / gap.allowed)
        ratio = vectors.dot(largest.first, largest.second) / vectors.dot(
            largest.first, largest.first
        )
        return (
            ratio
            if math.isfinite(ratio) and all(_is_explained(gap, ratio) for gap in gaps)
            else None
        )

    @property
    def is_everywhere(self) -> bool:
        """Whether all weights differ that have anything to compare."""
        gaps = self.step.changes if self.step.has_same_gradients else self.step.gradients
        return all(gap.is_wide for gap in gaps if gap.allowed < gap.size / 2)

    @property
    def loss_ratio(self) -> float | None:
        own, other = self.step.first.loss, self.step.second.loss
        return other / own if own and other is not None else None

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
        is_apart = self.loss_ratio is not None and not math.isclose(
            self.loss_ratio, 1, rel_tol=self.tolerance
        )
        return "loss" if not self.has_same_loss and (is_apart or any(self.strayed)) else "gradients"

    @cached_property
    def _tolerances(self) -> list[float]:
        found = [gap.allowed / gap.size for gap in self.step.gradients if gap.size]
        return [min(one, _WIDEST_FOR_OPS) for one in found if math.isfinite(one)] or [
            _WIDEST_FOR_OPS
        ]

    @property
    def tolerance(self) -> float:
        """For the forward pass. It is smooth, as the last layer's gradient is, where others jump with each ReLU."""
        return min(self._tolerances)

    @property
    def _full_traces(self) -> tuple[Trace, Trace] | None:
        return (
            self.traces if self.traces and all(trace.has_results for trace in self.traces) else None
        )

    @cached_property
    def strayed(self) -> tuple[list[Op], list[Op]]:
        """The ops of each forward pass whose results the other never comes back to."""
        traces = self._full_traces
        if traces is None or self.has_same_loss or self.step.has_same_gradients:
            return [], []
        own, other = (trace.ops for trace in traces)
        return origin.strayed_forward(own, other, self.tolerance), origin.strayed_forward(
            other, own, self.tolerance
        )

    def confounder(self) -> Confounder | None:
        """If the losses agree, or one factor is all that differs, both saw the same data."""
        if self.traces is None or self.has_same_loss or self.step.has_same_gradients or self.ratio:
            return None
        own, other = self.strayed if self._full_traces else (self.traces[0].ops, self.traces[1].ops)
        return (
            confounders.other_data(own, other, self.traces, self.precision)
            or confounders.other_draws(self.traces, self.precision)
            or confounders.compiled_draws(self.updates)
        )

    @cached_property
    def culprits(self) -> list[tuple[str, Op]]:
        """The op at which each side parts from the other, the more telling one first."""
        if self._full_traces is None or any(
            update.changes_when_compiled for update in self.updates
        ):
            return []
        if self.what == "loss":
            return self._forward_culprits(self._full_traces)
        return self._backward_culprits(self._full_traces) if self.what == "gradients" else []

    def _forward_culprits(self, traces: tuple[Trace, Trace]) -> list[tuple[str, Op]]:
        strayed: tuple[list[Op], ...] = self.strayed
        if confounders.is_padded_otherwise(traces):
            strayed = tuple([op for op in ops if op.is_scalar] for ops in strayed)
        found = [(side, ops[0]) for side, ops in zip(SIDES, strayed, strict=True) if ops]
        if (
            not found
        ):  # each op is right for its part of the batch, so the parts are weighted wrongly
            found = [
                (side, trace.ops[-1])
                for side, trace in zip(SIDES, traces, strict=True)
                if trace.ops
            ]
        return found[::-1]

    def _backward_culprits(self, traces: tuple[Trace, Trace]) -> list[tuple[str, Op]]:
        factor = (
            self.step.second.loss_factor / self.step.first.loss_factor * (self.loss_ratio or 1.0)
        )
        tolerance = median(self._tolerances)
        own, other = (trace.ops for trace in traces)
        own_names = {gap.pair.first for gap in self.gaps}
        other_names = {gap.pair.second for gap in self.gaps}
        searches = {
            "second": (origin.BackwardSearch(other, own, tolerance, 1 / factor), other_names),
            "first": (origin.BackwardSearch(own, other, tolerance, factor), own_names),
        }
        found = [
            (side, op)
            for side, (search, names) in searches.items()
            if (op := search.culprit(names))
        ]
        if not found and not self.is_everywhere and not self.odd_write:
            found = [
                (side, op)
                for side, (search, names) in searches.items()
                if (op := search.user_of(names))
            ]
        return sorted(found, key=lambda one: not (one[1].is_cut or one[1].is_custom))

    @cached_property
    def odd_write(self) -> tuple[str, Place] | None:
        """A line that changes gradients after backward, and that the other program does not have."""
        if self.traces is None:
            return None
        own, other = (trace.writes for trace in self.traces)
        for side, writes, others in (("second", other, own), ("first", own, other)):
            for place in writes:
                if all(place.source != one.source for one in others):
                    return side, place
        return None

    def lines(self) -> list[Line]:
        if self.culprits:
            return [
                Line(side, op.place.site, op.place.source, self._remark(op))
                for side, op in self.culprits
            ]
        if self.what == "update":
            places = [("second", self.step.second.place), ("first", self.step.first.place)]
            return [Line(side, place.site, place.source) for side, place in places if place]
        write = self.odd_write
        if write is None and self._full_traces and self._full_traces[1].writes:
            write = "second", self._full_traces[1].writes[0]
        if write and self.what == "gradients":
            side, place = write
            return [Line(side, place.site, place.source, "it changes the gradients after backward")]
        return []

    def _remark(self, op: Op) -> str:
        name = op.name.strip("_")
        where = f"{name} in `{op.module}`" if op.module else name
        if self.what == "loss":
            return f"the result of {where}"
        return f"{where} lets no gradient through" if op.is_cut else f"the backward of {where}"


def _is_explained(gap: Gap, ratio: float) -> bool:
    rest = vectors.distance(vectors.times(gap.first, ratio), gap.second)
    return rest <= max(
        gap.allowed * max(abs(ratio), 1), _UNEXPLAINED * min(gap.distance, vectors.norm(gap.second))
    )

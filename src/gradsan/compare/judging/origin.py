"""The op at which two traces part.

A rewrite has ops that the other program lacks, such as the exp() of a softmax that is written out.
So an op has not strayed just because nothing gives its result. It has strayed if nothing that
follows from it agrees again.
"""

from collections import defaultdict
from collections.abc import Iterable

from gradsan.compare.judging.summaries import OpIndex, agree
from gradsan.model.recording import Op, Summary

_STRICTER = 10
"""Later ops dilute a difference, so they must agree this much more closely to rule one out."""


def strayed_forward(ops: list[Op], other: list[Op], tolerance: float) -> list[Op]:
    """The ops that have strayed from the other trace, in forward order."""
    index = OpIndex(other)
    agreeing = []
    for i, op in enumerate(ops):
        if _is_telling(op) and index.has(op, tolerance / _STRICTER):
            agreeing.append(i)
    sound = _with_ancestors(ops, agreeing)
    return [op for i, op in enumerate(ops) if i not in sound and not index.has(op, tolerance)]


def _with_ancestors(ops: list[Op], starts: list[int]) -> set[int]:
    queue = list(starts)
    seen = set(starts)
    for i in queue:
        for operand in ops[i].operands:
            # An operand that comes after the op feeds only the later rounds of a loop.
            if operand < i and operand not in seen:
                seen.add(operand)
                queue.append(operand)
    return seen


def is_unusual(op: Op) -> bool:
    """Whether it stops the gradient, or has a backward that was written by hand."""
    return op.is_cut or op.is_custom


def _is_telling(op: Op) -> bool:
    """Zeros, masks and indices agree too easily."""
    return op.is_tracked and op.result.squares > 0


def _outside_custom(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if not op.is_inside_custom]


class BackwardSearch:
    """For two traces whose forward passes agree."""

    def __init__(self, ours: list[Op], other: list[Op], tolerance: float, factor: float) -> None:
        """`factor` is how much larger the other's gradients should be, as under a GradScaler."""
        self._ops = ours
        self._index = OpIndex(other)
        self._tolerance = tolerance
        self._factor = factor
        self._consumers: defaultdict[int, list[int]] = defaultdict(list)
        for i, op in enumerate(ours):
            for operand in op.operands:
                self._consumers[operand].append(i)

    def culprit(self, weights: set[str]) -> Op | None:
        """The first op in backward order that hands another gradient on towards these weights."""
        reached = sorted(self._reached_from(weights))
        strayed = [i for i in reached if self._has_gradient_to_compare(self._ops[i])]
        if not strayed:  # the culprit lies among ops that the other program spells otherwise
            return self._last_unusual_without_counterpart(reached)
        last = strayed[-1]
        if not self._ops[last].is_tracked:
            return self._cut_above(last)
        consumers = [self._ops[i] for i in self._consumers[last]]
        return self._most_suspect(consumers) or self._ops[last]

    def _last_unusual_without_counterpart(self, indices: list[int]) -> Op | None:
        for i in reversed(indices):
            op = self._ops[i]
            if is_unusual(op) and not self._counterparts(op):
                return op
        return None

    def _most_suspect(self, ops: list[Op]) -> Op | None:
        return max(reversed(_outside_custom(ops)), key=self._suspicion, default=None)

    def user_of(self, weights: set[str]) -> Op | None:
        """The op to blame if every op received the same gradient, but these weights did not."""
        return self._most_suspect([op for op in self._ops if weights.intersection(op.weights)])

    def _reached_from(self, weights: set[str]) -> list[int]:
        """Going forward from the weights, for as long as the gradients do not agree."""
        starts = [i for i, op in enumerate(self._ops) if weights.intersection(op.weights)]
        seen = set(starts)
        reached = []
        for i in starts:
            if not self._has_same_gradient(self._ops[i]):
                reached.append(i)
                starts += [consumer for consumer in self._consumers[i] if consumer not in seen]
                seen.update(self._consumers[i])
        return reached

    def _counterparts(self, op: Op) -> list[Op]:
        return _outside_custom(self._index.counterparts(op, self._tolerance))

    def _has_gradient_to_compare(self, op: Op) -> bool:
        if op.is_inside_custom or op.is_scalar:
            return False
        return any(op.gradient or other.gradient for other in self._counterparts(op))

    def _has_same_gradient(self, op: Op) -> bool:
        for other in self._counterparts(op):
            if self._agree(op.gradient, other.gradient):
                return True
            if self._agree(op.first_gradient, other.first_gradient):
                return True
        return False

    def _agree(self, ours: Summary | None, other: Summary | None) -> bool:
        """If a tensor is computed again for each part or rank, the copies share its gradient."""
        if ours is None or other is None:
            return False
        share = ours.count / other.count if ours.count and other.count else 1
        return agree(ours.times(self._factor * share), other, self._tolerance)

    def _cut_above(self, start: int) -> Op | None:
        ancestors = [start]
        seen = {start}
        for i in ancestors:
            if self._ops[i].is_cut:
                return self._ops[i]
            ancestors += [operand for operand in self._ops[i].operands if operand not in seen]
            seen.update(self._ops[i].operands)
        return None

    def _suspicion(self, op: Op) -> tuple[bool, bool, bool]:
        """Highest for an op that the other program does not have."""
        is_new = all(other.name != op.name for other in self._counterparts(op))
        return is_new and op.is_cut, op.is_custom, is_new

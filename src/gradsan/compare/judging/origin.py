"""The op at which two traces part.

A rewrite has ops that the other program lacks, such as the exp() of a softmax that is written out. So an op has not
strayed just because nothing gives its result. It has strayed if nothing that follows from it agrees again.
"""

from collections import defaultdict

from gradsan.compare.judging.summaries import OpIndex, agree
from gradsan.model.recording import Op, Summary

_STRICTER = 10
"""Later ops dilute a difference. So they must agree this much more closely to show that there was none."""


def strayed_forward(own: list[Op], other: list[Op], tolerance: float) -> list[Op]:
    """In forward order."""
    index = OpIndex(other)
    sound = [
        i for i, op in enumerate(own) if _is_telling(op) and index.has(op, tolerance / _STRICTER)
    ]
    vouched_for = set(sound)
    for i in sound:
        for operand in own[i].operands:
            if (
                operand < i and operand not in vouched_for
            ):  # a later one feeds only the later rounds of a loop
                vouched_for.add(operand)
                sound.append(operand)
    return [op for i, op in enumerate(own) if i not in vouched_for and not index.has(op, tolerance)]


def _is_telling(op: Op) -> bool:
    """Zeros, masks and indices agree too easily."""
    return op.is_tracked and op.result.squares > 0


class BackwardSearch:
    """For two traces whose forward passes agree."""

    def __init__(self, own: list[Op], other: list[Op], tolerance: float, factor: float) -> None:
        """`factor` is how much larger the other's gradients are for no fault, as under a GradScaler."""
        self._ops = own
        self._index = OpIndex(other)
        self._tolerance = tolerance
        self._factor = factor
        self._consumers: defaultdict[int, list[int]] = defaultdict(list)
        for i, op in enumerate(own):
            for operand in op.operands:
                self._consumers[operand].append(i)

    def culprit(self, weights: set[str]) -> Op | None:
        """The first op in backward order that hands on another gradient, on the way to one of these weights."""
        reached = sorted(self._reached_from(weights))
        strayed = [i for i in reached if self._has_gradient_to_compare(self._ops[i])]
        if not strayed:  # it lies among ops that the other program spells otherwise
            unusual = [
                self._ops[i] for i in reached if self._ops[i].is_cut or self._ops[i].is_custom
            ]
            return next((op for op in reversed(unusual) if not self._counterparts(op)), None)
        last = max(strayed)
        if not self._ops[last].is_tracked:
            return self._cut_above(last)
        consumers = [
            self._ops[i] for i in self._consumers[last] if not self._ops[i].is_inside_custom
        ]
        return max(reversed(consumers), key=self._suspicion, default=self._ops[last])

    def user_of(self, weights: set[str]) -> Op | None:
        """For when every op received the same gradient, and yet these weights did not."""
        users = [
            op for op in self._ops if weights.intersection(op.weights) and not op.is_inside_custom
        ]
        return max(reversed(users), key=self._suspicion, default=None)

    def _reached_from(self, weights: set[str]) -> list[int]:
        """Going forward from the weights, for as long as the gradients do not agree."""
        starts = [i for i, op in enumerate(self._ops) if weights.intersection(op.weights)]
        seen, reached = set(starts), []
        for i in starts:
            if not self._has_same_gradient(self._ops[i]):
                reached.append(i)
                starts += [consumer for consumer in self._consumers[i] if consumer not in seen]
                seen.update(self._consumers[i])
        return reached

    def _counterparts(self, op: Op) -> list[Op]:
        return [
            other
            for other in self._index.counterparts(op, self._tolerance)
            if not other.is_inside_custom
        ]

    def _has_gradient_to_compare(self, op: Op) -> bool:
        counterparts = [] if op.is_inside_custom or op.is_scalar else self._counterparts(op)
        return bool(counterparts) and any(one.gradient for one in (op, *counterparts))

    def _has_same_gradient(self, op: Op) -> bool:
        for other in self._counterparts(op):
            if self._agree(op.gradient, other.gradient) or self._agree(
                op.first_gradient, other.first_gradient
            ):
                return True
        return False

    def _agree(self, own: Summary | None, other: Summary | None) -> bool:
        """If one program computes a tensor again for each part or rank, the copies share its gradient."""
        if own is None or other is None:
            return False
        share = own.count / other.count if own.count and other.count else 1
        return agree(own.times(self._factor * share), other, self._tolerance)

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

"""One recording from the messages of all ranks."""

import dataclasses
import math

from gradsan.compare.judging import vectors
from gradsan.model.recording import (
    Message,
    Op,
    Recording,
    Summary,
    Trace,
    Update,
    Weight,
    WeightUpdate,
)

_SAME_GRADIENT = 1e-3
"""Averaged gradients are equal to the bit, but each rank may then clip with its own rounding."""


class Assembly:
    def __init__(self, *, without_dropout: bool) -> None:
        self.recording = Recording(without_dropout=without_dropout)
        self._waiting: dict[int, list[Message]] = {}
        self._processes: dict[int, object] = {}

    def take(self, message: Message, process: object = None) -> None:
        """Of several processes that train as one rank, the first counts."""
        if message.update is None:
            return
        if self._processes.setdefault(message.rank, process) != process:
            return
        self.recording.ranks = max(self.recording.ranks, message.ranks)
        self.recording.torch = message.torch
        self._waiting.setdefault(message.rank, []).append(message)
        while len(self._waiting) == self.recording.ranks and all(self._waiting.values()):
            self._assemble([self._waiting[rank].pop(0) for rank in sorted(self._waiting)])

    @property
    def silent_ranks(self) -> list[int]:
        """The ranks that have made no update, though others have."""
        if not self._waiting:
            return []
        return [rank for rank in range(self.recording.ranks) if rank not in self._waiting]

    def _assemble(self, messages: list[Message]) -> None:
        weights = self.recording.weights
        for message in messages:
            for name, weight in message.weights.items():
                weight.first_update = len(self.recording.updates) + 1
                if name in weights:
                    weight = _joined_weight(weights[name], weight)
                weights[name] = weight
        updates = [message.update for message in messages if message.update]
        losses = [update.loss for update in updates if update.loss is not None]
        whole = updates[0]
        for part in updates[1:]:
            self._join(whole, part)
        if losses:
            whole.loss = sum(losses) / len(losses)
            whole.loss_factor *= len(losses)
        self.recording.updates.append(whole)

    def _join(self, whole: Update, part: Update) -> None:
        """Shards are added up. For a weight that every rank has in full, the first rank counts."""
        for name, entry in part.weights.items():
            known = whole.weights.get(name)
            if known is None:
                group = _group_in(whole, part, entry)
                whole.weights[name] = dataclasses.replace(entry, group=group)
            elif self.recording.weights[name].is_shard:
                whole.weights[name] = _joined_entry(known, entry)
            elif _has_other_gradient(known, entry):
                whole.ranks_agree = False
        if part.is_skipped:
            whole.is_skipped = True
        whole.precision = max(whole.precision, part.precision)
        if whole.trace and part.trace:
            _join_trace(whole.trace, part.trace)
        else:
            whole.trace = None


def _has_other_gradient(known: WeightUpdate, other: WeightUpdate) -> bool:
    distance = vectors.distance(known.gradient, other.gradient)
    return distance > _SAME_GRADIENT * vectors.norm(known.gradient)


def _group_in(whole: Update, part: Update, entry: WeightUpdate) -> int | None:
    if entry.group is None:
        return None
    settings = part.groups[entry.group]
    if settings not in whole.groups:
        whole.groups.append(settings)
    return whole.groups.index(settings)


def _joined_weight(known: Weight, other: Weight) -> Weight:
    if not known.is_shard:
        return known
    start = vectors.plus(known.start, other.start)
    return dataclasses.replace(known, start=start, squares=known.squares + other.squares)


def _joined_entry(known: WeightUpdate, other: WeightUpdate) -> WeightUpdate:
    gradient = None
    if known.gradient or other.gradient:
        gradient = vectors.plus(known.gradient, other.gradient)
    change = vectors.plus(known.change, other.change)
    return WeightUpdate(gradient, change, math.hypot(known.norm, other.norm), known.group)


def _join_trace(whole: Trace, part: Trace) -> None:
    indices = _place_ops(whole, part)
    for index, op in zip(indices, part.ops, strict=True):
        target = whole.ops[index]
        operands = {indices[operand] for operand in op.operands}
        target.operands = sorted(operands.union(target.operands))
        is_copy = target.result is op.result
        if not is_copy:
            _add_op(target, op)
    if not part.has_results:
        whole.has_results = False
    whole.draws += part.draws


def _place_ops(whole: Trace, part: Trace) -> list[int]:
    """The index in `whole` of each op of `part`. An op that is not there yet is copied in.

    Ranks run the same ops as a rule, so those of one line and module are paired off in order.
    """
    unpaired: dict[tuple[object, ...], list[int]] = {}
    for index, op in enumerate(whole.ops):
        unpaired.setdefault(_identity(op), []).append(index)
    indices = []
    for op in part.ops:
        alike = unpaired.get(_identity(op))
        if alike:
            indices.append(alike.pop(0))
        else:
            indices.append(len(whole.ops))
            whole.ops.append(dataclasses.replace(op, operands=[]))
    return indices


def _identity(op: Op) -> tuple[object, ...]:
    return op.name, op.module, op.place.source


def _add_op(target: Op, op: Op) -> None:
    target.result += op.result
    target.first_result += op.first_result
    target.gradient = _sum(target.gradient, op.gradient)
    target.first_gradient = _sum(target.first_gradient, op.first_gradient)
    target.data = _sum(target.data, op.data)
    target.part_sizes += op.part_sizes
    if target.tokens and op.tokens:
        target.tokens = [a + b for a, b in zip(target.tokens, op.tokens, strict=True)]


def _sum(a: Summary | None, b: Summary | None) -> Summary | None:
    if a is None:
        return b
    if b is None:
        return a
    return a + b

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
"""Averaged gradients are equal to the bit, but ranks may then clip them with sums in another order."""


class Assembly:
    def __init__(self, *, without_dropout: bool) -> None:
        self.recording = Recording(without_dropout=without_dropout)
        self._waiting: dict[int, list[Message]] = {}
        self._processes: dict[int, object] = {}

    def take(self, message: Message, process: object = None) -> None:
        """Of several processes that train as one rank, the first counts."""
        if message.update is None or self._processes.setdefault(message.rank, process) != process:
            return
        self.recording.ranks = max(self.recording.ranks, message.ranks)
        self.recording.torch = message.torch
        self._waiting.setdefault(message.rank, []).append(message)
        while len(self._waiting) == self.recording.ranks and all(self._waiting.values()):
            self._assemble([self._waiting[rank].pop(0) for rank in sorted(self._waiting)])

    @property
    def silent_ranks(self) -> list[int]:
        """Those that have made no update, though others have."""
        return [
            rank
            for rank in range(self.recording.ranks)
            if self._waiting and rank not in self._waiting
        ]

    def _assemble(self, messages: list[Message]) -> None:
        weights = self.recording.weights
        for message in messages:
            for name, weight in message.weights.items():
                weight.first_update = len(self.recording.updates) + 1
                weights[name] = _joined_weight(weights[name], weight) if name in weights else weight
        whole, *others = (message.update for message in messages if message.update)
        losses = [update.loss for update in (whole, *others) if update.loss is not None]
        for update in others:
            self._join(whole, update)
        whole.loss = sum(losses) / len(losses) if losses else None
        whole.loss_factor *= max(len(losses), 1)
        self.recording.updates.append(whole)

    def _join(self, whole: Update, part: Update) -> None:
        """Of a weight that every rank has whole, the first rank's counts."""
        for name, entry in part.weights.items():
            known = whole.weights.get(name)
            if known is None:
                whole.weights[name] = dataclasses.replace(
                    entry, group=_group_in(whole, part, entry)
                )
            elif self.recording.weights[name].is_shard:
                whole.weights[name] = _joined_entry(known, entry)
            elif vectors.distance(known.gradient, entry.gradient) > _SAME_GRADIENT * vectors.norm(
                known.gradient
            ):
                whole.ranks_agree = False
        whole.is_skipped |= part.is_skipped
        whole.precision = max(whole.precision, part.precision)
        whole.trace = _joined_trace(whole.trace, part.trace) if whole.trace and part.trace else None


def _group_in(whole: Update, part: Update, entry: WeightUpdate) -> int | None:
    if entry.group is None:
        return None
    if (settings := part.groups[entry.group]) not in whole.groups:
        whole.groups.append(settings)
    return whole.groups.index(settings)


def _joined_weight(known: Weight, other: Weight) -> Weight:
    if not known.is_shard:
        return known
    start = vectors.plus(known.start, other.start)
    return dataclasses.replace(known, start=start, squares=known.squares + other.squares)


def _joined_entry(known: WeightUpdate, other: WeightUpdate) -> WeightUpdate:
    gradient = (
        vectors.plus(known.gradient, other.gradient) if known.gradient or other.gradient else None
    )
    change = vectors.plus(known.change, other.change)
    return WeightUpdate(gradient, change, math.hypot(known.norm, other.norm), known.group)


def _joined_trace(whole: Trace, part: Trace) -> Trace:
    """Ranks run the same ops, as a rule. Those of one line and module are paired off in their order."""
    known: dict[tuple[object, ...], list[int]] = {}
    for index, op in enumerate(whole.ops):
        known.setdefault(_identity(op), []).append(index)
    indices = []
    for op in part.ops:
        if alike := known.get(_identity(op)):
            indices.append(alike.pop(0))
        else:
            indices.append(len(whole.ops))
            whole.ops.append(dataclasses.replace(op, operands=[]))
    for index, op in zip(indices, part.ops, strict=True):
        target = whole.ops[index]
        target.operands = sorted({*target.operands, *(indices[operand] for operand in op.operands)})
        if target.result is not op.result:
            _add_op(target, op)
    whole.has_results &= part.has_results
    whole.draws += part.draws
    return whole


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
    return a + b if a and b else a or b

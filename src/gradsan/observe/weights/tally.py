"""The counts of the closing line."""

from collections.abc import Iterable

import torch
from torch.nn import Module

from gradsan.model.finding import Weights
from gradsan.observe.weights.records import LeafRecord, LeafRecords

STOPPED_STEPS = 100
"""A weight that stands still for fewer steps may only be waiting for its turn."""
_STEPS_TO_BEGIN = 2


class Tally:
    def __init__(self, records: LeafRecords) -> None:
        self._records = records
        self._trained_and_dead = 0
        self._frozen: set[int] = set()
        self._trainable: set[int] = set()

    def note_models(self, modules: Iterable[Module], held: Iterable[torch.Tensor]) -> None:
        """A weight that is in no graph and in no optimizer shows only in its model."""
        parameters = list(held)
        visited: set[Module] = set()
        for module in modules:
            for _, part in Module.named_modules(module, visited):
                parameters += Module.parameters(part, recurse=False)
        self._frozen = {id(weight) for weight in parameters if not weight.requires_grad}
        self._trainable = set(map(id, parameters)) - self._frozen

    def counts_as_frozen(self, leaves: Iterable[int]) -> bool:
        return not self._frozen.isdisjoint(leaves)

    def count(self, updates: int) -> Weights | None:
        while self._records.departed:
            if self._records.departed.pop().has_moved:
                self._trained_and_dead += 1
        records = {}
        for key, record in self._records.by_identity.items():
            if record.is_weight or record.has_moved:
                records[key] = record
        if not (records or self._frozen or self._trained_and_dead):
            return None
        weights = Weights(trained=self._trained_and_dead, updates=updates)
        weights.frozen = len(self._frozen - records.keys())
        weights.idle = len(self._trainable - records.keys())
        for key, record in records.items():
            self._add(weights, key, record)
        has_trained = weights.trained > 0
        weights.still_since = _still_since(list(records.values()), has_trained=has_trained)
        return weights

    def _add(self, weights: Weights, key: int, record: LeafRecord) -> None:
        if not record.is_finite:
            weights.not_finite += 1
        has_missed_updates = weights.updates > 0 and not record.was_compared_after_update
        if record.has_moved:
            weights.trained += 1
            if record.audited_at >= record.still_since + STOPPED_STEPS:
                weights.stopped += 1
        elif key in self._frozen:
            weights.frozen += 1
        elif record.moved is not None and not has_missed_updates:
            weights.idle += 1
        elif record.audited.sum is not None or key in self._trainable:
            weights.unread += 1


def _still_since(records: list[LeafRecord], *, has_trained: bool) -> int | None:
    """The step since which no weight has moved, if that was long enough ago to say so."""
    compared = [record for record in records if record.moved is not None]
    if not compared:
        return None
    last_moves = [record.still_since for record in compared if record.has_moved]
    first_look = min(record.still_since for record in compared)
    since = max(last_moves, default=first_look)
    last_audit = max(record.audited_at for record in compared)
    enough = STOPPED_STEPS if has_trained else _STEPS_TO_BEGIN
    return since if last_audit >= since + enough else None

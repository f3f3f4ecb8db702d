"""The counts of the closing line."""

from collections.abc import Iterable

import torch
from torch.nn import Module

from gradsan.model.finding import Weights
from gradsan.observe.weights.records import LeafRecord, LeafRecords

STOPPED_STEPS = 100
"""A weight that stands still for fewer steps may only be waiting for its turn."""
_ENOUGH_STEPS = 2


class Tally:
    def __init__(self, records: LeafRecords) -> None:
        self._records = records
        self._departed = Weights()
        self._frozen: set[int] = set()
        self._unused: set[int] = set()

    def note_models(self, modules: Iterable[Module], held: Iterable[torch.Tensor]) -> None:
        """A weight that is in no graph and in no optimizer shows only in its model."""
        parameters = {id(one): one for one in held}
        visited: set[Module] = set()
        for module in modules:
            for _, part in Module.named_modules(module, visited):
                parameters.update((id(one), one) for one in Module.parameters(part, recurse=False))
        self._frozen = {key for key, one in parameters.items() if not one.requires_grad}
        self._unused = parameters.keys() - self._frozen

    def counts_as_frozen(self, leaves: Iterable[int]) -> bool:
        return not self._frozen.isdisjoint(leaves)

    def count(self, updates: int) -> Weights | None:
        while self._records.departed:
            self._departed.trained += self._records.departed.pop().has_moved
        records = {
            key: one
            for key, one in self._records.by_identity.items()
            if one.is_weight or one.has_moved
        }
        weights = Weights(trained=self._departed.trained, updates=updates)
        weights.frozen = len(self._frozen - records.keys())
        weights.idle = len(self._unused - records.keys())
        for key, record in records.items():
            weights.not_finite += not record.is_finite
            if record.has_moved:
                weights.trained += 1
                weights.stopped += record.audited_at >= record.still_since + STOPPED_STEPS
            elif key in self._frozen:
                weights.frozen += 1
            elif record.moved is None or (updates and not record.was_compared_after_update):
                weights.unread += record.audited.sum is not None or key in self._unused
            else:
                weights.idle += 1
        weights.still_since = _still_since(
            list(records.values()), has_trained=bool(weights.trained)
        )
        return weights if records or self._frozen or weights.trained else None


def _still_since(records: list[LeafRecord], *, has_trained: bool) -> int | None:
    compared = [record for record in records if record.moved is not None]
    if not compared:
        return None
    moved = [record.still_since for record in compared if record.has_moved]
    since = max(moved) if moved else min(record.still_since for record in compared)
    enough = STOPPED_STEPS if has_trained else _ENOUGH_STEPS
    return since if max(record.audited_at for record in compared) >= since + enough else None

"""Describes live leaves in plain data, from what the audits have found."""

import torch
from torch.nn import Parameter

from gradsan._torch import nodes
from gradsan.model.graph import Leaf
from gradsan.model.history import History
from gradsan.model.leaves import LeafState
from gradsan.observe.device import YES
from gradsan.observe.threads import TrainingThreads
from gradsan.observe.weights.ledger import GradientWatch
from gradsan.observe.weights.records import LeafRecord, LeafRecords

Owners = dict[int, frozenset[int]]
"""The numbers of the optimizers that hold each leaf, by its id."""
_NO_OPTIMIZER = frozenset[int]()


class LeafStates:
    """With `wait`, a method waits for a GPU's answers. Otherwise it gives the last that arrived."""

    def __init__(
        self,
        history: History,
        records: LeafRecords,
        gradients: GradientWatch,
        threads: TrainingThreads,
    ) -> None:
        self._history = history
        self._records = records
        self._gradients = gradients
        self._threads = threads

    def for_graph(self, tensor: torch.Tensor, owners: Owners, *, wait: bool) -> Leaf:
        optimizers = owners.get(id(tensor), _NO_OPTIMIZER)
        leaf = Leaf(id(tensor), isinstance(tensor, Parameter), optimizers)
        record = self._records.find(tensor)
        if record is None:
            return leaf
        leaf.moved = record.has_moved or bool(record.has_changed(tensor, wait=wait))
        if record.last_walk is not None and record.walked_version != nodes.version(tensor):
            leaf.written_after = record.last_walk
        return leaf

    def of(
        self, leaves: dict[int, torch.Tensor], owners: Owners, *, wait: bool
    ) -> dict[int, LeafState]:
        states = {}
        for identity, tensor in leaves.items():
            optimizers = owners.get(identity, _NO_OPTIMIZER)
            states[identity] = self._state(tensor, optimizers, wait)
        return states

    def _state(self, tensor: torch.Tensor, optimizers: frozenset[int], wait: bool) -> LeafState:
        record = self._records.find(tensor)
        is_stepped = not optimizers.isdisjoint(self._history.stepping)
        changed: bool | None = None
        has_gradient: bool | None = None
        if tensor.requires_grad:
            if is_stepped and record and record.first_call and record.changed.value:
                # Nearly every weight of a healthy run is known to train, and needs no look.
                changed = has_gradient = True
            elif tensor.is_leaf and nodes.has_plain_data(tensor):
                record = record or self._records.of(tensor)
                changed = self._has_changed(tensor, record, is_stepped=is_stepped, wait=wait)
                has_gradient = True if changed else self._has_gradient(tensor, record, wait=wait)

        identity = id(tensor)
        size = tensor.numel()
        is_parameter = isinstance(tensor, Parameter)
        requires_grad = tensor.requires_grad
        if record is None:
            return LeafState(
                identity, size, is_parameter, optimizers, None, None, None, requires_grad
            )
        return LeafState(  # by position, which is much quicker than by keyword
            identity,
            size,
            is_parameter,
            optimizers,
            record.first_call.step if record.first_call else None,
            changed,
            has_gradient,
            requires_grad,
            record.since,
            record.trained_by,
            record.has_moved,
            record.moved,
            record.still_since,
            record.is_finite,
        )

    def _has_changed(
        self, tensor: torch.Tensor, record: LeafRecord, *, is_stepped: bool, wait: bool
    ) -> bool | None:
        if is_stepped and record.first_call:
            return record.changed.update(YES)
        if is_stepped and record.trained_by and self._gradients.of(tensor) is not None:
            return False  # it has stalled and may move by momentum alone, so only .grad tells
        return record.has_changed(tensor, wait=wait)

    def _has_gradient(self, tensor: torch.Tensor, record: LeafRecord, *, wait: bool) -> bool | None:
        if not self._threads.is_single:
            return True  # .grad must not be read, and a wrong "no" would be a false alarm
        answer = self._gradients.is_nonzero([tensor], unreadable=True, wait=wait)
        return record.has_gradient.update(answer)

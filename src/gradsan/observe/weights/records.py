"""What is remembered of each leaf from one audit to the next.

No leaf is referred to, not even weakly. Module.to may call torch.utils.swap_tensors, which refuses
a tensor that has a weak reference.
"""

import sys

import torch

from gradsan._torch import tensor_info
from gradsan.model.events import Call
from gradsan.model.history import History
from gradsan.model.tables import bound_by_tensor
from gradsan.observe.device import YES, Question
from gradsan.observe.weights import fingerprints
from gradsan.observe.weights.fingerprints import Fingerprint


class LeafRecord:
    __slots__ = (
        "attributes", "audited", "audited_at", "began_finite", "changed", "first_call",
        "first_total", "has_gradient", "has_moved", "is_finite", "is_weight", "last_reached",
        "last_walk", "made", "moved", "since", "start", "still_since", "trained_by",
        "walked_version", "was_compared_after_update",
    )  # fmt: skip

    def __init__(self, tensor: torch.Tensor, history: History) -> None:
        self.attributes = None if vars(tensor) else vars(tensor)
        """The tensor's own __dict__, which tells it from a later tensor with the same id.

        It is held only while it is empty, so that it keeps nothing of the user's alive.
        """
        self.made = history.parameters.get(id(tensor))
        self.is_weight = isinstance(tensor, torch.nn.Parameter)
        self.last_reached = 0
        """The step of the last walked call that reached it."""
        self.last_walk: int | None = None
        """The index of that call."""
        self.walked_version = 0
        self.trained_by: Call | None = None
        """If it trained and then stalled: a call that reached it while it trained."""

        self.audited = Fingerprint(tensor)
        """Its values at the last audit."""
        self.audited_at = history.step
        self.still_since = history.step
        self.began_finite = self.audited.is_surely_finite
        self.first_total = None if self.began_finite else fingerprints.total(tensor)
        self.moved: bool | None = None
        """Between the last two audits."""
        self.has_moved = False
        self.is_finite = True
        self.was_compared_after_update = False
        self.first_call: Call | None = None
        """The first walked call that reached it since it had to show that it trains."""
        self.begin_anew(history.step)

    def note_walk(self, call: Call, version: int) -> None:
        if self.first_call is None:
            self.first_call = call
        self.last_reached = call.step
        self.last_walk = call.index
        self.walked_version = version

    @property
    def was_training(self) -> bool:
        if not self.has_moved or self.first_call is None:
            return False
        has_stalled_before = self.trained_by is not None
        return bool(self.changed.value) or not has_stalled_before

    def begin_anew(self, step: int) -> None:
        """From this step on, it has to show again that it trains."""
        self.since = step
        self.start = self.audited
        self.first_call = None
        self.changed = Question()
        self.has_gradient = Question()

    def has_changed(self, tensor: torch.Tensor, *, wait: bool) -> bool | None:
        if self.changed.value or tensor_info.version(tensor) != self.start.version:
            return self.changed.update(YES)
        return self.changed.update(self.start.changed(tensor, wait=wait))


class LeafRecords:
    def __init__(self, history: History) -> None:
        self._history = history
        self.by_identity: dict[int, LeafRecord] = {}
        self.departed: list[LeafRecord] = []
        """Those of tensors that have died, until they are counted."""

    def find(self, tensor: torch.Tensor) -> LeafRecord | None:
        identity = id(tensor)
        record = self.by_identity.get(identity)
        if record is None or record.made is not self._history.parameters.get(identity):
            return None
        if record.attributes is not None and record.attributes is not tensor.__dict__:
            return None
        return record

    def of(self, tensor: torch.Tensor) -> LeafRecord:
        record = self.find(tensor)
        if record:
            return record
        if id(tensor) in self.by_identity:  # a dead tensor had the same id
            self.departed.append(self.by_identity[id(tensor)])
        record = self.by_identity[id(tensor)] = LeafRecord(tensor, self._history)
        return record

    def drop_dead(self) -> None:
        dead = []
        for identity, record in self.by_identity.items():
            # Once the tensor has died, only the record and getrefcount() refer to its __dict__.
            if record.attributes is not None and sys.getrefcount(record.attributes) <= 2:
                dead.append(identity)
            elif record.attributes:
                record.attributes = None
        self.departed += map(self.by_identity.pop, dead)
        bound_by_tensor(self.by_identity)

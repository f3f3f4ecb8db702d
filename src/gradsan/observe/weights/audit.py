"""The audit: at a steady rate, did each weight get a gradient, did it move, and is it finite?

It needs no trace, so it also works under torch.compile. A GPU's answers are picked up some steps later.
"""

import cmath
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gradsan._torch import nodes
from gradsan._torch.optimizers import has_zero_rate
from gradsan.model.events import Audit, Call
from gradsan.model.graph import Leaf
from gradsan.model.leaves import LeafState
from gradsan.observe import device
from gradsan.observe.device import Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.sampler import Sampler
from gradsan.observe.weights import fingerprints
from gradsan.observe.weights.fingerprints import Fingerprint
from gradsan.observe.weights.ledger import GradientWatch
from gradsan.observe.weights.optimizers import Optimizers
from gradsan.observe.weights.records import LeafRecord, LeafRecords

STALLED_STEPS = 4
"""A weight that trained and then stands still for this long has to show again that it trains."""
_ANSWER_STEPS = 4


class _Asked(NamedTuple):
    record: LeafRecord
    moved: Answer
    is_spoiled: Answer
    has_gradient: Answer | None
    """Asked only of a weight of an optimizer that has a .grad, though no walked call has reached it lately."""
    may_stall: bool


@dataclass
class _Look:
    step: int
    follows_update: bool
    asked: list[_Asked]
    scale_has_collapsed: Answer

    @property
    def has_arrived(self) -> bool:
        answers = [
            answer
            for one in self.asked
            for answer in (one.moved, one.is_spoiled, one.has_gradient)
            if answer
        ]
        return all(answer.value is not None for answer in (*answers, self.scale_has_collapsed))


class Auditor:
    def __init__(self, optimizers: Optimizers, gradients: GradientWatch, sampler: Sampler) -> None:
        self._optimizers = optimizers
        self._gradients = gradients
        self._sampler = sampler
        self._history = optimizers.history
        self.records = LeafRecords(self._history)
        self._look: _Look | None = None
        self._last_sound_step = 0
        self._last_move_step = 0
        self._audited_step = 0
        self._checked_step = 0

    def after_walk(self, backward: Backward) -> Audit | None:
        """After the call has run. Gives an audit if one has just been completed."""
        call = backward.call
        self.records.drop_dead()
        reached = [
            leaf
            for leaf in backward.leaves
            if id(leaf) in (call.leaves or ()) or id(leaf) in call.inputs
        ]
        for leaf in reached:
            self._note_reach(leaf, call)
        if call.nested:
            return None
        if self._look is None and self._sampler.audits(call):
            self._look = self._ask(
                reached + list(self._optimizers.parameters().values()), wait=False
            )
            self._audited_step = call.step
        elif (
            self._look is None and call.step == self._audited_step
        ):  # each call of a step may reach other leaves
            missed = [leaf for leaf in reached if self.records.of(leaf).audited_at < call.step]
            self._look = self._ask(missed, wait=False) if missed else None
        return self._collect()

    def after_step(self) -> None:
        """Weights that seem to stand still may be put back after each step, as in test-time adaptation."""
        step = self._history.step
        seemed_still = step == self._audited_step and self._last_move_step < step
        if seemed_still and step > max(self._checked_step, 1) and self._look is None:
            self._checked_step = step
            self._look = self._ask(list(self._optimizers.parameters().values()), wait=False)
            self._collect()

    def at_end(self, *, wait: bool) -> Audit | None:
        """Only the weights of optimizers that are still alive can be looked at once more."""
        if nodes.is_capturing():
            return None
        if wait and self._look:
            for asked in self._look.asked:
                device.wait_for(asked.record.audited.sum)
        earlier = self._collect()
        if self._look or not self._optimizers.living() or not self._history.begun:
            return earlier
        self._look = self._ask(list(self._optimizers.parameters().values()), wait=wait)
        last = self._collect()
        if last:
            last.is_last = True
        return last or earlier

    def _note_reach(self, leaf: torch.Tensor, call: Call) -> None:
        record = self.records.of(leaf)
        if record.first_call is None:
            record.first_call = call
        record.last_reached = call.step
        record.last_walk = call.index, nodes.version(leaf)

    def _ask(self, tensors: list[torch.Tensor], *, wait: bool) -> _Look | None:
        if nodes.is_capturing():
            return None
        held = self._optimizers.parameters()
        asked = []
        for identity, tensor in {id(one): one for one in tensors}.items():
            if tensor.requires_grad or self.records.find(tensor):
                record = self.records.of(tensor)
                record.is_weight |= identity in held
                asked += self._ask_about(tensor, record, is_held=identity in held, wait=wait)
        collapsed = self._gradients.scale_has_collapsed(wait=wait)
        return _Look(self._history.step, bool(self._history.update_count), asked, collapsed)

    def _ask_about(
        self, tensor: torch.Tensor, record: LeafRecord, *, is_held: bool, wait: bool
    ) -> list[_Asked]:
        is_new = record.moved is None and record.audited_at == self._history.step
        if is_new and record.audited.version == nodes.version(tensor):
            return []
        now = Fingerprint(tensor)
        earlier, record.audited = record.audited, now
        if not now.is_comparable(earlier):
            return []
        is_unreached = record.last_reached < record.audited_at
        record.audited_at = self._history.step
        has_gradient = None
        if is_held and is_unreached and self._gradients.of(tensor) is not None:
            has_gradient = self._gradients.is_nonzero([tensor], unreadable=True, wait=wait)
        moved = now.differs_from(earlier, wait=wait)
        is_spoiled = Answer(_is_spoiled(tensor, record), wait=wait)
        return [_Asked(record, moved, is_spoiled, has_gradient, is_unreached or not is_held)]

    def _collect(self) -> Audit | None:
        look = self._look
        if look is None:
            return None
        if not look.has_arrived:
            self._sampler.walk_in(self._history.step + _ANSWER_STEPS)
            return None
        self._look = None
        for asked in look.asked:
            self._take(asked, look)
        living = self._optimizers.living()
        audit = Audit(look.step, self._last_sound_step, self._last_move_step, frozenset(living))
        audit.without_rate = frozenset(
            number for number, optimizer in living.items() if has_zero_rate(optimizer)
        )
        audit.scale_has_collapsed = bool(look.scale_has_collapsed.value)
        if all(asked.record.is_finite for asked in look.asked):
            self._last_sound_step = look.step
        return audit

    def _take(self, asked: _Asked, look: _Look) -> None:
        record = asked.record
        record.moved = bool(asked.moved.value)
        record.is_finite = not asked.is_spoiled.value
        record.was_compared_after_update |= look.follows_update
        if record.moved:
            record.has_moved = True
            record.still_since = self._last_move_step = look.step
        if asked.has_gradient is not None:
            # Momentum and decay go on moving a weight whose gradient is all zeros.
            has_stalled = (
                not asked.has_gradient.value and look.step >= record.last_reached + STALLED_STEPS
            )
        else:
            has_stalled = asked.may_stall and look.step >= record.still_since + STALLED_STEPS
        was_training = record.has_moved and (record.changed.value or record.trained_by is None)
        if has_stalled and was_training and record.first_call:
            record.trained_by = record.first_call
            record.begin_anew(self._history.step)

    def describe(
        self, tensor: torch.Tensor, owners: dict[int, frozenset[int]], *, wait: bool
    ) -> Leaf:
        leaf = Leaf(
            id(tensor), isinstance(tensor, torch.nn.Parameter), owners.get(id(tensor), frozenset())
        )
        if record := self.records.find(tensor):
            leaf.moved = record.has_moved or bool(record.has_changed(tensor, wait=wait))
            if record.last_walk and record.last_walk[1] != nodes.version(tensor):
                leaf.written_after = record.last_walk[0]
        return leaf

    def states(self, reached: list[torch.Tensor], *, wait: bool) -> dict[int, LeafState]:
        """Of these leaves, and of those that optimizers hold."""
        owners = self._optimizers.owners()
        tensors = self._optimizers.parameters() | {id(leaf): leaf for leaf in reached}
        return {
            key: self._state(tensor, owners.get(key, frozenset()), wait=wait)
            for key, tensor in tensors.items()
        }

    def _state(self, tensor: torch.Tensor, optimizers: frozenset[int], *, wait: bool) -> LeafState:
        state = LeafState(
            id(tensor), tensor.numel(), isinstance(tensor, torch.nn.Parameter), optimizers
        )
        state.requires_grad = tensor.requires_grad
        record = self.records.find(tensor)
        is_stepped = not optimizers.isdisjoint(self._history.stepping)
        # Nearly every weight of a healthy run, so it is spared the questions below.
        is_training = is_stepped and record and record.first_call and record.changed.value
        is_readable = state.requires_grad and (
            is_training or (tensor.is_leaf and nodes.has_plain_data(tensor))
        )
        if is_readable and record is None:
            record = self.records.of(tensor)
        if record:
            state.first_step = record.first_call.step if record.first_call else None
            state.since = record.since
            state.trained_by = record.trained_by
            state.has_moved = record.has_moved
            state.moved = record.moved
            state.still_since = record.still_since
            state.is_finite = record.is_finite
        if not (record and is_readable):
            state.changed = state.has_gradient = None
            return state
        if is_training:
            state.changed = True
        elif is_stepped and record.first_call:
            state.changed = record.changed.update(Answer(True))
        elif is_stepped and record.trained_by and self._gradients.of(tensor) is not None:
            state.changed = False  # it may move by momentum alone, so only its gradient tells
        else:
            state.changed = record.has_changed(tensor, wait=wait)
        if not state.changed and self._sampler.is_single_threaded:
            answer = self._gradients.is_nonzero([tensor], unreadable=True, wait=wait)
            state.has_gradient = record.has_gradient.update(answer)
        return state


def _is_spoiled(tensor: torch.Tensor, record: LeafRecord) -> torch.Tensor | bool:
    """An infinity that a weight had from the start is a mask, and meant."""
    now, first = fingerprints.total(tensor), record.first_total
    if now is None or first is None:
        return False
    if not device.is_remote(now) and now.is_cpu and cmath.isfinite(now.item()):
        return False
    if now.device != first.device:
        return now.isnan()
    return ~now.isfinite() & (now != first)

"""The audit: at a steady rate, did each weight get a gradient, did it move, and is it finite?

It needs no trace, so it also works under torch.compile. A GPU's answers are picked up some steps later.
"""

import cmath
from dataclasses import dataclass

import torch

from gradsan._torch import nodes
from gradsan._torch.optimizers import has_zero_rate
from gradsan.model.events import Audit
from gradsan.model.graph import Leaf
from gradsan.model.leaves import LeafState
from gradsan.observe import device
from gradsan.observe.device import NO, YES, Answer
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


@dataclass(slots=True)
class _Asked:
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
        answers = {self.scale_has_collapsed}
        answers.update(one.moved for one in self.asked)
        answers.update(one.is_spoiled for one in self.asked)
        answers.update(one.has_gradient for one in self.asked if one.has_gradient)
        return all(answer.value is not None for answer in answers)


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
        reached = backward.reached
        records = list(map(self.records.of, reached))
        for leaf, record in zip(reached, records, strict=True):
            record.first_call = record.first_call or call
            record.last_reached = call.step
            record.last_walk = call.index
            record.walked_version = nodes.version(leaf)
        if call.nested:
            return None
        if self._look is None and self._sampler.schedule.audits(call):
            self._look = self._ask(reached, with_held=True, wait=False)
            self._audited_step = call.step
        elif (
            self._look is None and call.step == self._audited_step
        ):  # each call of a step may reach other leaves
            missed = [
                leaf
                for leaf, record in zip(reached, records, strict=True)
                if record.audited_at < call.step
            ]
            self._look = self._ask(missed, with_held=False, wait=False) if missed else None
        return self._collect()

    def after_step(self) -> None:
        """Weights that seem to stand still may be put back after each step, as in test-time adaptation."""
        step = self._history.step
        seemed_still = step == self._audited_step and self._last_move_step < step
        if seemed_still and step > max(self._checked_step, 1) and self._look is None:
            self._checked_step = step
            self._look = self._ask([], with_held=True, wait=False)
            self._collect()

    def at_end(self, *, wait: bool) -> Audit | None:
        """Only the weights of optimizers that are still alive can be looked at once more."""
        if nodes.is_capturing():
            return None
        if wait and self._look:
            for asked in self._look.asked:
                asked.record.audited.wait()
        earlier = self._collect()
        if self._look or not self._optimizers.living() or not self._history.begun:
            return earlier
        self._look = self._ask([], with_held=True, wait=wait)
        last = self._collect()
        if last:
            last.is_last = True
        return last or earlier

    def _ask(self, leaves: list[torch.Tensor], *, with_held: bool, wait: bool) -> _Look | None:
        if nodes.is_capturing():
            return None
        held = self._optimizers.parameters()
        tensors = dict(zip(map(id, leaves), leaves, strict=True))
        if with_held:
            tensors |= held
        asked = []
        for identity, tensor in tensors.items():
            record = self.records.of(tensor) if tensor.requires_grad else self.records.find(tensor)
            if record and (
                one := self._ask_about(tensor, record, is_held=identity in held, wait=wait)
            ):
                asked.append(one)
        collapsed = self._gradients.scale_has_collapsed(wait=wait)
        return _Look(self._history.step, bool(self._history.update_count), asked, collapsed)

    def _ask_about(
        self, tensor: torch.Tensor, record: LeafRecord, *, is_held: bool, wait: bool
    ) -> _Asked | None:
        record.is_weight |= is_held
        is_new = record.moved is None and record.audited_at == self._history.step
        if is_new and record.audited.version == nodes.version(tensor):
            return None
        now = Fingerprint(tensor)
        earlier, record.audited = record.audited, now
        if not now.is_comparable(earlier):
            return None
        is_unreached = record.last_reached < record.audited_at
        record.audited_at = self._history.step
        has_gradient = None
        if is_held and is_unreached and self._gradients.of(tensor) is not None:
            has_gradient = self._gradients.is_nonzero([tensor], unreadable=True, wait=wait)
        moved = now.differs_from(earlier, wait=wait)
        is_spoiled = NO if now.is_surely_finite else Answer(_is_spoiled(tensor, record), wait=wait)
        return _Asked(record, moved, is_spoiled, has_gradient, is_unreached or not is_held)

    def _collect(self) -> Audit | None:
        look = self._look
        if look is None:
            return None
        if not look.has_arrived:
            self._sampler.schedule.walk_in(self._history.step + _ANSWER_STEPS)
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
        record.moved = asked.moved is YES or bool(asked.moved.value)
        record.is_finite = asked.is_spoiled is NO or not asked.is_spoiled.value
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
            if record.last_walk is not None and record.walked_version != nodes.version(tensor):
                leaf.written_after = record.last_walk
        return leaf

    def states(
        self, leaves: dict[int, torch.Tensor], owners: dict[int, frozenset[int]], *, wait: bool
    ) -> dict[int, LeafState]:
        nobody = frozenset[int]()
        return {
            key: self._state(key, tensor, owners.get(key, nobody), wait)
            for key, tensor in leaves.items()
        }

    def _state(
        self, identity: int, tensor: torch.Tensor, optimizers: frozenset[int], wait: bool
    ) -> LeafState:
        requires_grad = tensor.requires_grad
        record = self.records.find(tensor)
        is_stepped = not optimizers.isdisjoint(self._history.stepping)
        # Nearly every weight of a healthy run, so it is spared the questions below.
        is_training = is_stepped and record and record.first_call and record.changed.value
        is_readable = requires_grad and (
            is_training or (tensor.is_leaf and nodes.has_plain_data(tensor))
        )
        if is_readable and record is None:
            record = self.records.of(tensor)
        size, is_parameter = tensor.numel(), isinstance(tensor, torch.nn.Parameter)
        if record is None:
            return LeafState(
                identity, size, is_parameter, optimizers, None, None, None, requires_grad
            )
        changed: bool | None = None
        has_gradient: bool | None = None
        if is_readable:
            changed = (
                True
                if is_training
                else self._has_changed(tensor, record, is_stepped=is_stepped, wait=wait)
            )
            has_gradient = True
            if not changed and self._sampler.threads.is_single:
                answer = self._gradients.is_nonzero([tensor], unreadable=True, wait=wait)
                has_gradient = record.has_gradient.update(answer)
        return LeafState(  # by position, which is much the quickest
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
            return False  # it may move by momentum alone, so only its gradient tells
        return record.has_changed(tensor, wait=wait)


def _is_spoiled(tensor: torch.Tensor, record: LeafRecord) -> torch.Tensor | bool:
    """An infinity that a weight had from the start is a mask, and meant."""
    now, first = fingerprints.total(tensor), record.first_total
    if now is None or (first is None and not record.began_finite):
        return False
    if not device.is_remote(now) and now.is_cpu and cmath.isfinite(now.item()):
        return False
    if first is None:
        return ~now.isfinite()
    if now.device != first.device:
        return now.isnan()
    return ~now.isfinite() & (now != first)

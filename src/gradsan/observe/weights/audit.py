"""The audit: at a steady rate, did each weight get a gradient, did it move, and is it finite?

It needs no trace, so it also works under torch.compile. An audit has two halves, asking and
collecting, because a GPU's answers arrive some steps later. The CPU's are there at once.
"""

import cmath
from dataclasses import dataclass

import torch

from gradsan._torch import tensor_info
from gradsan._torch.optimizers import has_zero_rate
from gradsan.model.events import Audit
from gradsan.observe import device
from gradsan.observe.device import NO, YES, Answer
from gradsan.observe.graph.backward import Backward
from gradsan.observe.schedule import Schedule
from gradsan.observe.weights import fingerprints
from gradsan.observe.weights.fingerprints import Fingerprint
from gradsan.observe.weights.ledger import GradientWatch
from gradsan.observe.weights.optimizers import Optimizers
from gradsan.observe.weights.records import LeafRecord, LeafRecords

STALLED_STEPS = 4
"""A weight that trained and then stands still for this long has to show again that it trains."""


@dataclass(slots=True)
class _WeightAnswers:
    record: LeafRecord
    moved: Answer
    is_nonfinite: Answer
    has_gradient: Answer | None
    """Asked only of an optimizer's weight that has a .grad, though no recent walk reached it."""
    may_stall: bool


@dataclass
class _PendingAudit:
    step: int
    follows_update: bool
    weights: list[_WeightAnswers]
    scale_has_collapsed: Answer

    @property
    def has_arrived(self) -> bool:
        answers = {self.scale_has_collapsed}
        for weight in self.weights:
            answers.add(weight.moved)
            answers.add(weight.is_nonfinite)
            if weight.has_gradient:
                answers.add(weight.has_gradient)
        return all(answer.value is not None for answer in answers)


class Auditor:
    def __init__(
        self, optimizers: Optimizers, gradients: GradientWatch, schedule: Schedule
    ) -> None:
        self._optimizers = optimizers
        self._gradients = gradients
        self._schedule = schedule
        self._history = optimizers.history
        self.records = LeafRecords(self._history)
        self._pending: _PendingAudit | None = None
        self._last_finite_step = 0
        self._last_move_step = 0
        self._audited_step = 0
        self._step_checked_after_update = 1
        """Nothing can have moved before the first step's audit, so that one proves nothing."""

    def after_walk(self, backward: Backward) -> Audit | None:
        """After the call has run. Gives an audit if one has just been completed."""
        call = backward.call
        self.records.drop_dead()
        reached = backward.reached
        not_yet_audited = []
        for leaf in reached:
            record = self.records.of(leaf)
            record.note_walk(call, tensor_info.version(leaf))
            if record.audited_at < call.step:
                not_yet_audited.append(leaf)
        if call.nested:
            return None
        if self._pending is None:
            if self._schedule.audits(call):
                self._audited_step = call.step
                self._pending = self._ask(reached, with_held=True, wait=False)
            elif call.step == self._audited_step and not_yet_audited:
                # Each call of a step may reach other leaves.
                self._pending = self._ask(not_yet_audited, with_held=False, wait=False)
        return self._collect()

    def after_step(self) -> None:
        """Looks again right after an update, if this step's audit found that nothing had moved.

        Some programs put their weights back after each step, as test-time adaptation does.
        """
        step = self._history.step
        if step != self._audited_step or self._last_move_step >= step:
            return
        if step > self._step_checked_after_update and self._pending is None:
            self._step_checked_after_update = step
            self._pending = self._ask([], with_held=True, wait=False)
            self._collect()

    def at_end(self, *, wait: bool) -> Audit | None:
        """Only the weights of optimizers that are still alive can be looked at once more."""
        if tensor_info.is_capturing():
            return None
        if wait and self._pending:
            for weight in self._pending.weights:
                weight.record.audited.wait()
        earlier = self._collect()
        if self._pending or not self._optimizers.living() or not self._history.begun:
            return earlier
        self._pending = self._ask([], with_held=True, wait=wait)
        last = self._collect()
        if last is None:
            return earlier
        last.is_last = True
        return last

    def _ask(
        self, leaves: list[torch.Tensor], *, with_held: bool, wait: bool
    ) -> _PendingAudit | None:
        """`with_held` adds all the weights that optimizers hold."""
        if tensor_info.is_capturing():
            return None
        held = self._optimizers.parameters()
        tensors = {id(leaf): leaf for leaf in leaves}
        if with_held:
            tensors |= held
        weights = []
        for identity, tensor in tensors.items():
            record = self.records.of(tensor) if tensor.requires_grad else self.records.find(tensor)
            if record is None:
                continue
            answers = self._ask_about(tensor, record, is_held=identity in held, wait=wait)
            if answers:
                weights.append(answers)
        return _PendingAudit(
            self._history.step,
            follows_update=self._history.update_count > 0,
            weights=weights,
            scale_has_collapsed=self._gradients.scale_has_collapsed(wait=wait),
        )

    def _ask_about(
        self, tensor: torch.Tensor, record: LeafRecord, *, is_held: bool, wait: bool
    ) -> _WeightAnswers | None:
        """None if there is nothing to compare the weight with."""
        if is_held:
            record.is_weight = True
        is_new = record.moved is None and record.audited_at == self._history.step
        if is_new and record.audited.version == tensor_info.version(tensor):
            return None
        earlier = record.audited
        now = Fingerprint(tensor)
        record.audited = now
        if not now.is_comparable(earlier):
            return None
        is_unreached = record.last_reached < record.audited_at
        record.audited_at = self._history.step

        has_gradient = None
        if is_held and is_unreached and self._gradients.of(tensor) is not None:
            has_gradient = self._gradients.is_nonzero([tensor], unreadable=True, wait=wait)
        moved = now.differs_from(earlier, wait=wait)
        is_nonfinite = NO
        if not now.is_surely_finite:
            is_nonfinite = Answer(_has_turned_nonfinite(tensor, record), wait=wait)
        may_stall = is_unreached or not is_held
        return _WeightAnswers(record, moved, is_nonfinite, has_gradient, may_stall)

    def _collect(self) -> Audit | None:
        pending = self._pending
        if pending is None:
            return None
        if not pending.has_arrived:
            self._schedule.walk_in(self._history.step + device.ANSWER_STEPS)
            return None
        self._pending = None
        for weight in pending.weights:
            self._update_record(weight, pending)
        living = self._optimizers.living()
        without_rate = [number for number in living if has_zero_rate(living[number])]
        audit = Audit(
            pending.step,
            self._last_finite_step,
            self._last_move_step,
            frozenset(living),
            without_rate=frozenset(without_rate),
            scale_has_collapsed=bool(pending.scale_has_collapsed.value),
        )
        if all(weight.record.is_finite for weight in pending.weights):
            self._last_finite_step = pending.step
        return audit

    def _update_record(self, weight: _WeightAnswers, pending: _PendingAudit) -> None:
        record = weight.record
        record.moved = weight.moved is YES or bool(weight.moved.value)
        record.is_finite = weight.is_nonfinite is NO or not weight.is_nonfinite.value
        if pending.follows_update:
            record.was_compared_after_update = True
        if record.moved:
            record.has_moved = True
            record.still_since = pending.step
            self._last_move_step = pending.step
        if _has_stalled(weight, pending.step) and record.was_training:
            record.trained_by = record.first_call
            record.begin_anew(self._history.step)


def _has_stalled(weight: _WeightAnswers, step: int) -> bool:
    record = weight.record
    if weight.has_gradient is None:
        return weight.may_stall and step >= record.still_since + STALLED_STEPS
    # Momentum and decay go on moving a weight whose gradient is all zeros.
    return not weight.has_gradient.value and step >= record.last_reached + STALLED_STEPS


def _has_turned_nonfinite(tensor: torch.Tensor, record: LeafRecord) -> torch.Tensor | bool:
    """An infinity that a weight had from the start is a mask, and no fault."""
    first = record.first_total
    if first is None and not record.began_finite:
        return False
    now = fingerprints.total(tensor)
    if now is None:
        return False
    is_at_hand = now.is_cpu and not device.is_remote(now)
    if is_at_hand and cmath.isfinite(now.item()):
        return False
    if first is None:
        return ~now.isfinite()
    if now.device != first.device:
        return now.isnan()
    return ~now.isfinite() & (now != first)

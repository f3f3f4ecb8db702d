"""Notes each cut, a place where a value loses its graph, and follows the value from there."""

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradsan.model.events import Call, Cut, GradModeOff, Reason, Sources, Traced
from gradsan.model.history import History
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.trace import op_names
from gradsan.observe.trace.cut_off import leaves_under, path_down, terms_under
from gradsan.observe.trace.operands import MOST_ITEMS, Op
from gradsan.observe.trace.provenance import UNKNOWN, Provenance, merged


class Cuts:
    def __init__(self, history: History, emit: Callable[[Traced], None]) -> None:
        self._history = history
        self._emit = emit
        self.provenance = Provenance()
        self._grad_mode_off: GradModeOff | None = None
        self._since_backward: dict[object, Cut] = {}
        """A line in an inner loop makes only one cut between two backward calls."""

    def restart(self) -> None:
        """After each backward call."""
        self._since_backward.clear()
        self.provenance.forget_conversions()

    def forget(self) -> None:
        """When the trace stops."""
        self._grad_mode_off = None
        self.provenance.forget()

    def note_grad_mode(self, op: Op, result: None, frame: FrameType) -> None:
        is_enabled = op.items[0]
        if is_enabled:
            self._grad_mode_off = None
        elif self._grad_mode_off is None:
            self._grad_mode_off = GradModeOff(*stacks.caller(frame))
            self._emit(self._grad_mode_off)

    @property
    def is_in_checkpoint(self) -> bool:
        """A reentrant checkpoint runs its region without grad mode."""
        switch = self._grad_mode_off
        return switch is not None and switch.library == "torch.utils.checkpoint"

    def inherited(self, name: str, op: Op) -> Sources:
        """The earlier cuts that reach the result through the operands without a graph."""
        if name in op_names.TAKES_FORM_ONLY:
            return UNKNOWN
        if name in op_names.BUILDS_FROM_DATA and not op.tensors:
            return self.provenance.of_data(op.items)
        items = op.items
        if name in op_names.TAKES_FORM_OF_OTHERS:
            items = items[:1]
        elif name in op_names.REPLACES_VALUES:
            items = items[1:]
        known = []
        for item in items:
            if type(item) is float:
                sources = self.provenance.of_number(item)
            elif (type(item) is Tensor or type(item) is Parameter) and not item.requires_grad:
                sources = self.provenance.of(item)
            else:
                continue
            if sources is not UNKNOWN:
                known.append(sources)
        return merged(known)

    def sources_of_constant(self, name: str, op: Op, reason: Reason, frame: FrameType) -> Sources:
        """For a result without a graph. If an operand had one, this op is a new cut."""
        inherited = self.inherited(name, op)
        attached = op.attached
        if name in op_names.TAKES_FORM_OF_OTHERS:
            attached = [tensor for tensor in attached if tensor is op.items[0]]
        if not attached or name in op_names.TAKES_FORM_ONLY:
            return inherited

        if reason == "discrete":
            reason = _reason_in_this_mode()
        is_region = reason in ("no-grad", "inference")
        leaves = leaves_under(attached)
        if is_region and (region := self._cut_of_this_region(inherited, reason)):
            region.leaves |= leaves
            return inherited

        cut = self.cut(reason, name, leaves, frame)
        numbering = Numbering(self._history)
        if not cut.terms and not is_region:
            cut.path = path_down(attached[0], numbering)
        if len(cut.terms) < MOST_ITEMS:
            cut.terms |= terms_under(attached, numbering)
        if attached[0] is op.tensors[0]:
            return merged([Sources((cut,)), inherited])
        return merged([inherited, Sources((cut,))])

    def _cut_of_this_region(self, inherited: Sources, reason: Reason) -> Cut | None:
        """All that one no_grad or inference_mode block computes is one cut."""
        switch = self._switch_for(reason)
        for cut in inherited.cuts:
            if cut.reason == reason and cut.switch is switch and cut.before == self._history.begun:
                return cut
        return None

    def _switch_for(self, reason: Reason) -> GradModeOff | None:
        return self._grad_mode_off if reason == "no-grad" else None

    def cut(self, reason: Reason, op: str, leaves: frozenset[int], frame: FrameType) -> Cut:
        switch = self._switch_for(reason)
        stack = switch.stack if switch and self.is_in_checkpoint else stacks.users_stack(frame)
        cut = self._since_backward.get((reason, stack))
        if cut is None:
            cut = Cut(stack, reason, op, leaves, switch)
            self._since_backward[reason, stack] = cut
            self._emit(cut)
        elif not leaves <= cut.leaves:
            cut.leaves |= leaves
        return cut

    def note_gradients(self, call: Call, gradients: Iterable[Any], stack: Stack) -> None:
        """A gradient without a graph is a cut too. `stack` is where the program got these."""
        cut = self._since_backward.get((call, stack))
        if cut is None:
            cut = Cut(stack, "gradient", call.api, call.depends or frozenset(), call=call)
            self._since_backward[call, stack] = cut
            self._emit(cut)
        for gradient in gradients:
            if type(gradient) is Tensor and not gradient.requires_grad:
                self.provenance.assign(gradient, Sources((cut,)))

    def pass_on(self, arguments: tuple[Any, ...], result: Tensor) -> bool:
        """Gives the result the sources of its operands, if all are constants with the same ones.

        This is the short way for the many ops of a rollout or a validation. False if it is closed.
        """
        shared = UNKNOWN
        for item in arguments:
            if type(item) is int or type(item) is bool:
                continue
            if type(item) is not Tensor or item.requires_grad:
                return False
            sources = self.provenance.of(item)
            if shared is UNKNOWN:
                shared = sources
            elif sources is not UNKNOWN and sources != shared:
                return False
        if shared is UNKNOWN:
            return True
        if has_gradient_cut(shared):
            return False
        self.provenance.assign(result, shared)
        return True


def has_gradient_cut(sources: Sources) -> bool:
    return any(cut.reason == "gradient" for cut in sources.cuts)


def _reason_in_this_mode() -> Reason:
    """Why an ordinary op gave no graph. With grad mode on, its result is an index or a mask."""
    if torch.is_inference_mode_enabled():
        return "inference"
    return "discrete" if torch.is_grad_enabled() else "no-grad"

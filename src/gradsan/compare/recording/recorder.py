"""Records one run, from its ops, its backward calls and its optimizers' steps."""

from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType

import torch
from torch.nn import Module

from gradsan._torch import compiler, hiding, randomness
from gradsan.compare.recording import executions, naming
from gradsan.compare.recording.backward_calls import BackwardCalls
from gradsan.compare.recording.optimizer_steps import OptimizerSteps
from gradsan.compare.recording.perturbing import Perturber
from gradsan.compare.recording.tracer import Tracer
from gradsan.compare.recording.updates import Updates
from gradsan.model.recording import Message, Orders

_NOT_COMPUTING = ("data", "data=", "grad=", "requires_grad_", "detach")


class Recorder:
    def __init__(
        self, orders: Orders, send: Callable[[Message], None], stop: Callable[[], None]
    ) -> None:
        """`stop` is called after the last update that is wanted. It need not return."""
        self._orders = orders
        self._tracer = Tracer(self)
        self._updates = Updates(orders, self._tracer, send, stop)
        self._perturber = Perturber(orders.perturbation)
        self._has_perturbed_all = False
        self.on_use: Callable[[list[torch.Tensor]], None] = lambda operands: None
        self.finish = self._updates.finish

    def install(self, undo: ExitStack) -> None:
        if self._orders.without_dropout:
            randomness.switch_dropout_off(undo)
        BackwardCalls(self._updates, self._forward_ends).install(undo)
        OptimizerSteps(self._updates).install(undo)
        if self._orders.perturb_from:
            compiler.before_compiled_calls(self._compiled_call_begins, undo)
        self._tracer.install(undo)

    @property
    def has_seen_backward(self) -> bool:
        return self._updates.open.number > 1 or self._updates.open.update.calls > 0

    def has_differentiated(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor has gone into a backward call. After a step, any tensor counts."""
        if self._updates.coming > 1:
            return True
        maker = self._tracer.maker_of(tensor)
        if maker is None:
            return self.has_seen_backward
        return maker.counted_in > 0

    def is_weight(self, tensor: torch.Tensor) -> bool:
        return self._updates.weights.is_weight(tensor)

    def trace_fails(self) -> None:
        self._updates.trace_fails()

    def before_use(self, name: str, operands: list[torch.Tensor]) -> None:
        self.on_use(operands)
        if self._is_time_to_perturb() and torch.is_grad_enabled() and name not in _NOT_COMPUTING:
            with hiding.unobserved():
                self._perturber.perturb(filter(self.is_weight, operands))

    def gradients_written(self, leaves: list[torch.Tensor], frame: FrameType) -> None:
        place = executions.locate(frame).place
        current = self._updates.open
        if current.update.calls and not current.stepped and place not in current.table.trace.writes:
            current.table.trace.writes.append(place)
        for weight in self._updates.by_hand(leaves):
            gradient = weight.gradient()
            if gradient and any(gradient):
                current.add_by_hand(weight, gradient)

    def _forward_ends(self) -> None:
        if self._is_time_to_perturb():
            self._perturber.may_repeat = False

    def _is_time_to_perturb(self) -> bool:
        first = self._orders.perturb_from
        return first is not None and self._updates.coming >= first

    def _compiled_call_begins(self) -> None:
        if self._is_time_to_perturb() and not self._has_perturbed_all and torch.is_grad_enabled():
            self._has_perturbed_all = True
            with self._updates.looking():
                for module in naming.all_modules():
                    self._perturber.perturb(Module.parameters(module, recurse=False))

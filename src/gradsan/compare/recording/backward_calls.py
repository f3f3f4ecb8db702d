"""What each backward call adds to an update: its loss, its ops, and gradients applied by hand."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Parameter

from gradsan._torch import calls, compiler, nodes, scaling, tensor_info
from gradsan._torch.nodes import ACCUMULATE_GRAD
from gradsan.compare.recording.executions import tensors_in
from gradsan.compare.recording.updates import Updates


def _seeded_loss(output: object, seed: torch.Tensor | None) -> float | None:
    """The output times the gradient that backward starts with. None unless it is one number."""
    if not isinstance(output, torch.Tensor):
        return None
    if output.numel() != 1 or not tensor_info.has_plain_data(output):
        return None
    loss = float(output.detach().real)
    return loss if seed is None else loss * float(seed.detach().real)


class BackwardCalls:
    def __init__(self, updates: Updates, on_forward_end: Callable[[], None]) -> None:
        self._updates = updates
        self._tracer = updates.tracer
        self._weights = updates.weights
        self._on_forward_end = on_forward_end
        self._scaler: GradScaler | None = None
        """The scaler that has scaled the loss of the coming call."""
        self._depth = 0
        self._reached: dict[int, torch.Tensor] = {}

    def install(self, undo: ExitStack) -> None:
        compiler.hide(BackwardCalls.backward_begins, BackwardCalls.backward_ends)
        calls.observe_backward(self, undo)
        scaling.observe(self._loss_scaled, undo)

    def _loss_scaled(self, scaler: GradScaler) -> None:
        self._scaler = scaler

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
        if compiler.is_tracing() or tensor_info.is_capturing():
            return None
        request = calls.request(*arguments, **options)
        if not self._depth and not self._updates.is_in_line_search:
            self._follow_replaced_leaves(request)
            self._updates.close_if_updated()
        self._depth += 1
        self._updates.is_in_backward = True
        self._tracer.pause()
        with self._updates.looking():
            if self._depth == 1:
                self._reached = {}
                if self._trains(request):
                    self._note_forward(request, arguments[1])
            if request.accumulates:
                self._reached |= self._leaves_of(request)
        return request

    def backward_ends(self, token: Any, result: Any, error: BaseException | None) -> None:
        if token is None:
            return
        self._depth -= 1
        self._tracer.resume()
        if self._depth:
            return
        self._updates.is_in_backward = False
        with self._updates.looking():
            reached = self._tracer.reached
            self._tracer.reached = []
            if error is None and self._trains(token):
                self._updates.open.table.add_backward(reached)
                if token.accumulates:
                    self._note_accumulated_gradients()
                else:
                    self._note_returned_gradients(token, result)
            elif error is None and not token.accumulates:
                self._tracer.note_gradients_of(tensors_in(token.outputs), tensors_in(result))
            for execution in reached:
                execution.gradients = []

    def _trains(self, request: calls.Request) -> bool:
        """A gradient that stays differentiable, or is of an input, is part of a forward pass."""
        if self._updates.is_in_line_search:
            return False
        if request.accumulates:
            return True
        is_of_weights = any(map(self._weights.is_weight, tensors_in(request.inputs)))
        return is_of_weights and not request.creates

    def _note_forward(self, request: calls.Request, seeds: Any) -> None:
        update = self._updates.open.update
        table = self._updates.open.table
        update.calls += 1
        self._on_forward_end()
        if self._scaler:
            update.loss_factor = self._scaler.get_scale()
            self._scaler = None
        for output, seed in zip(request.outputs, seeds, strict=True):
            loss = _seeded_loss(output, seed)
            if loss is not None:
                update.loss = (update.loss or 0.0) + loss / update.loss_factor
        losses = [self._tracer.maker_of(output) for output in tensors_in(request.outputs)]
        self._weights.used |= table.add_forward(losses)
        table.trace.draws += self._tracer.draws
        self._tracer.draws = []
        self._tracer.end_forward()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._updates.rank = torch.distributed.get_rank()
            self._updates.ranks = torch.distributed.get_world_size()

    def _leaves_of(self, request: calls.Request) -> dict[int, torch.Tensor]:
        """The weights under the call's outputs, by id."""
        leaves = {}
        for node in nodes.walk(nodes.nodes_of(request.outputs)) or ():
            if type(node) is ACCUMULATE_GRAD and self._weights.is_weight(node.variable):
                leaves[id(node.variable)] = node.variable
        return leaves

    def _follow_replaced_leaves(self, request: calls.Request) -> None:
        """A program without an optimizer may update a weight by replacing it with a new tensor."""
        if self._weights.held or not self._updates.open.update.calls:
            return
        with self._updates.looking():
            leaves = self._leaves_of(request).values()
            bare = [leaf for leaf in leaves if not isinstance(leaf, Parameter)]
            self._weights.follow(bare, sys._getframe())  # noqa: SLF001

    def _note_returned_gradients(self, request: calls.Request, gradients: Any) -> None:
        for leaf, gradient in zip(request.inputs, gradients, strict=True):
            if gradient is None or not isinstance(leaf, torch.Tensor):
                continue
            if self._weights.is_weight(leaf):
                for weight in self._updates.by_hand([leaf]):
                    self._updates.open.add_by_hand(weight, weight.gradient(gradient))

    def _note_accumulated_gradients(self) -> None:
        filled = []
        for leaf in self._reached.values():
            if leaf.grad is not None:
                filled.append(leaf)
                self._tracer.gradient_owners[tensor_info.storage_of(leaf.grad)[0]] = leaf
        for weight in self._updates.by_hand(filled):
            self._updates.open.add_by_hand(weight, weight.gradient())

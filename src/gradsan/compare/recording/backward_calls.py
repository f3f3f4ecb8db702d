"""What each backward call adds to an update: its loss, its ops, and the gradients that no optimizer will read."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn import Parameter

from gradsan._torch import calls, compiler, nodes, scaling
from gradsan._torch.nodes import ACCUMULATE_GRAD
from gradsan.compare.recording.executions import tensors_in
from gradsan.compare.recording.updates import Updates


class BackwardCalls:
    def __init__(self, updates: Updates, on_forward_end: Callable[[], None]) -> None:
        self._updates = updates
        self._tracer = updates.tracer
        self._weights = updates.weights
        self._on_forward_end = on_forward_end
        self._scaler: GradScaler | None = None
        """The one that has scaled the coming call's loss."""
        self._depth = 0
        self._reached: dict[int, torch.Tensor] = {}

    def install(self, undo: ExitStack) -> None:
        compiler.hide(BackwardCalls.backward_begins, BackwardCalls.backward_ends)
        calls.observe_backward(self, undo)
        scaling.observe(self._loss_scaled, undo)

    def _loss_scaled(self, scaler: GradScaler) -> None:
        self._scaler = scaler

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> object:
        if compiler.is_tracing() or nodes.is_capturing():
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
            reached, self._tracer.reached = self._tracer.reached, []
            if error is None and self._trains(token):
                self._updates.open.table.add_backward(reached)
                self._note_gradients(token, result)
            elif error is None and not token.accumulates:
                self._tracer.note_gradients_of(tensors_in(token.outputs), tensors_in(result))
            for execution in reached:
                execution.gradients = []

    def _trains(self, request: calls.Request) -> bool:
        """A gradient that is kept differentiable, or is of an input, is part of a forward pass."""
        if self._updates.is_in_line_search:
            return False
        is_of_weights = any(map(self._weights.is_weight, tensors_in(request.inputs)))
        return request.accumulates or (is_of_weights and not request.creates)

    def _note_forward(self, request: calls.Request, seeds: Any) -> None:
        update, trace = self._updates.open.update, self._updates.open.table.trace
        update.calls += 1
        self._on_forward_end()
        if self._scaler:
            update.loss_factor = self._scaler.get_scale()
            self._scaler = None
        for output, seed in zip(request.outputs, seeds, strict=True):
            if (
                isinstance(output, torch.Tensor)
                and output.numel() == 1
                and nodes.has_plain_data(output)
            ):
                loss = float(output.detach().real) * (
                    1.0 if seed is None else float(seed.detach().real)
                )
                update.loss = (update.loss or 0.0) + loss / update.loss_factor
        losses = [self._tracer.maker_of(output) for output in tensors_in(request.outputs)]
        self._weights.used |= self._updates.open.table.add_forward(losses)
        trace.draws += self._tracer.draws
        self._tracer.draws = []
        self._tracer.end_forward()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._updates.rank = torch.distributed.get_rank()
            self._updates.ranks = torch.distributed.get_world_size()

    def _leaves_of(self, request: calls.Request) -> dict[int, torch.Tensor]:
        roots = [node for node in map(nodes.node_of, request.outputs) if node is not None]
        leaves = [
            node.variable for node in nodes.walk(roots) or () if type(node) is ACCUMULATE_GRAD
        ]
        return {id(leaf): leaf for leaf in leaves if self._weights.is_weight(leaf)}

    def _follow_replaced_leaves(self, request: calls.Request) -> None:
        """A program without an optimizer may update a weight by making a new tensor in its place."""
        if not self._weights.held and self._updates.open.update.calls:
            with self._updates.looking():
                bare = [
                    leaf
                    for leaf in self._leaves_of(request).values()
                    if not isinstance(leaf, Parameter)
                ]
                self._weights.follow(bare, sys._getframe())  # noqa: SLF001

    def _note_gradients(self, request: calls.Request, result: Any) -> None:
        if not request.accumulates:
            for leaf, gradient in zip(request.inputs, result, strict=True):
                if (
                    gradient is not None
                    and isinstance(leaf, torch.Tensor)
                    and self._weights.is_weight(leaf)
                ):
                    for weight in self._updates.by_hand([leaf]):
                        self._updates.open.add_by_hand(weight, weight.gradient(gradient))
            return
        filled = []
        for leaf in self._reached.values():
            if leaf.grad is not None:
                filled.append(leaf)
                self._tracer.gradient_owners[nodes.storage_of(leaf.grad)[0]] = leaf
        for weight in self._updates.by_hand(filled):
            self._updates.open.add_by_hand(weight, weight.gradient())

"""Traced writes into tensors, and what the program does with gradients by hand."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from gradsan._torch import tensor_info
from gradsan.model.events import GradWrite, HandUpdate, Traced, Write, ZeroGrad
from gradsan.model.history import History
from gradsan.model.tables import bound_by_tensor
from gradsan.observe import stacks
from gradsan.observe.trace import op_names
from gradsan.observe.trace.cuts import Cuts, has_gradient_cut
from gradsan.observe.trace.operands import PLAIN, Op
from gradsan.observe.weights.ledger import GradientWatch


class Writes:
    def __init__(
        self,
        history: History,
        gradients: GradientWatch,
        cuts: Cuts,
        emit: Callable[[Traced], None],
    ) -> None:
        self._history = history
        self._gradients = gradients
        self._cuts = cuts
        self._emit = emit
        self.leaves_read: dict[int, int] = {}
        """The leaves whose .grad was read since the last backward call, which may now be updated.

        Each is entered under its own id, and under that of its memory, which `.data` shares.
        """

    def restart(self) -> None:
        self.leaves_read.clear()
        bound_by_tensor(self._history.out_of_place_updates)

    def note_write(self, name: str, tensor: torch.Tensor, frame: FrameType) -> None:
        if frame.f_code.co_name == "_load_from_state_dict":
            made = self._history.parameters.get(id(tensor))
            if made:
                made.is_copy = True
        stack = stacks.users_stack(frame)
        storage, storage_bytes = tensor_info.storage_of(tensor)
        self._emit(Write(stack, name, storage, torch.is_grad_enabled(), self._is_data_of(tensor)))

        leaf = self._gradients.leaf_of(tensor)
        if not leaf:
            self._note_update_in_place(tensor, frame)
        elif name in op_names.CLEARS and tensor.nbytes == storage_bytes:
            self._emit(ZeroGrad(stack, frozenset({leaf})))
        else:
            self._emit(GradWrite(stack, leaf))

    def _is_data_of(self, tensor: torch.Tensor) -> bool:
        """Whether the program got it as the `.data` of a tensor with a graph."""
        if tensor.requires_grad:
            return False
        cuts = self._cuts.provenance.of(tensor).cuts
        return bool(cuts) and cuts[0].op == "data"

    def _note_update_in_place(self, tensor: torch.Tensor, frame: FrameType) -> None:
        for key in (id(tensor_info.memory_of(tensor)), id(tensor)):
            leaf = self.leaves_read.pop(key, None)
            if leaf:
                self._emit(HandUpdate(stacks.users_stack(frame), leaf))
                return

    def note_sum(self, name: str, op: Op, frame: FrameType) -> None:
        """Notices `w - lr * w.grad`, which makes a new tensor and leaves the weight as it is."""
        first, *others = op.tensors
        leaf = self.leaves_read.get(id(tensor_info.memory_of(first)))
        if not leaf or not others:
            return
        if name in op_names.SUBTRACTS and not torch.is_grad_enabled():
            is_update = True  # under no_grad a value is not followed back to its gradient
        else:
            is_update = any(has_gradient_cut(self._cuts.provenance.of(other)) for other in others)
        if is_update:
            self._history.out_of_place_updates[leaf] = stacks.users_stack(frame)

    def note_data_set(self, op: Op, result: None, frame: FrameType) -> None:
        if op.tensors:
            self._note_update_in_place(op.tensors[0], frame)

    def note_grad_read(self, op: Op, gradient: Any, frame: FrameType) -> None:
        if gradient is None or not op.tensors:
            return
        leaf = op.tensors[0]
        if not self._gradients.note_read(leaf, gradient, frame):
            return
        memory = tensor_info.memory_of(leaf)
        if memory is not None and type(gradient) in PLAIN:
            self.leaves_read[id(leaf)] = id(leaf)
            self.leaves_read[id(memory)] = id(leaf)
        for call in reversed(self._history.calls):
            if call.accumulates:
                self._cuts.note_gradients(call, [gradient], stacks.users_stack(frame))
                break

    def note_grad_set(self, op: Op, result: None, frame: FrameType) -> None:
        if not op.tensors:
            return
        leaf = id(op.tensors[0])
        stack = stacks.users_stack(frame)
        if op.items[1] is None:
            self._emit(ZeroGrad(stack, frozenset({leaf})))
        else:
            self._gradients.record("replaced", [leaf])
            self._emit(GradWrite(stack, leaf))

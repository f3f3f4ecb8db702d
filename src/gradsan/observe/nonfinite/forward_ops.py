"""Finds the op of a forward pass that first gives a NaN or an infinity.

It reads every result, so it runs only with --nan.
"""

import math
import weakref
from types import FrameType
from typing import Any

import torch

from gradsan._torch import nodes
from gradsan.model.events import NonFiniteOp
from gradsan.observe import stacks
from gradsan.observe.nonfinite.values import (
    Index,
    describe_operand,
    first_nonfinite,
    has_nonfinite,
    word_for,
)
from gradsan.observe.trace.operands import Op, tensors_in

_UNINITIALISED = frozenset(
    {"empty", "empty_like", "new_empty", "empty_strided", "new", "Tensor", "resize_"}
)
_LABELS = ("the first operand", "the second", "the third")


class ForwardOps:
    def __init__(self) -> None:
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, NonFiniteOp]
        self._origins = weakref.WeakKeyDictionary()
        self._masks: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The tensors with an infinity that the program spelled out, as an attention mask has."""
        self.latest: NonFiniteOp | None = None
        """The origin of the last result that was not finite."""

    def origin_of(self, tensor: torch.Tensor) -> NonFiniteOp | None:
        if not has_nonfinite(tensor):
            return None
        memory = nodes.memory_of(tensor)
        return None if memory is None else self._origins.get(memory)

    def read(self, name: str, op: Op, result: Any, frame: FrameType) -> None:
        if name in _UNINITIALISED or name == "grad":
            return
        written = op.written()
        for output in written or tensors_in(result):
            index = first_nonfinite(output)
            if index is not None:
                self._note(name, op, output.detach(), index, frame, is_in_place=bool(written))

    def _note(
        self,
        name: str,
        op: Op,
        output: torch.Tensor,
        index: Index,
        frame: FrameType,
        *,
        is_in_place: bool,
    ) -> None:
        memory = output.untyped_storage()
        operands = [tensor.detach() for tensor in op.tensors if nodes.has_plain_data(tensor)]
        nonfinite = list(filter(has_nonfinite, operands))
        origin = self._earlier_origin(nonfinite)
        if origin is None:
            value = word_for(output, index)
            is_spelled_out = any(map(_is_nonfinite_float, op.items))
            if value != "NaN" and (is_spelled_out or any(map(self._is_mask, nonfinite))):
                self._masks.add(memory)
                return
            overwritten = memory if is_in_place else None
            origin = NonFiniteOp(
                stacks.users_stack(frame),
                name.strip("_"),
                value,
                _describe(operands, overwritten, output.shape, index),
                is_inherited=is_spelled_out or self._has_unexplained(nonfinite, overwritten),
                sequence=nodes.next_sequence(),
            )
        self._origins[memory] = origin
        self.latest = origin

    def _earlier_origin(self, operands: list[torch.Tensor]) -> NonFiniteOp | None:
        """That of a NaN is preferred, since an infinity is often harmless."""
        origins = filter(None, map(self.origin_of, operands))
        return min(origins, key=lambda origin: origin.value != "NaN", default=None)

    def _is_mask(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._masks

    def _has_unexplained(
        self, nonfinite: list[torch.Tensor], overwritten: torch.UntypedStorage | None
    ) -> bool:
        """Whether an operand came with such a value from outside the trace, as data does."""
        for tensor in nonfinite:
            if tensor.untyped_storage() is not overwritten and not self._is_mask(tensor):
                return True
        return False


def _is_nonfinite_float(item: object) -> bool:
    return type(item) is float and not math.isfinite(item)


def _describe(
    operands: list[torch.Tensor],
    overwritten: torch.UntypedStorage | None,
    shape: torch.Size,
    index: Index,
) -> list[str]:
    labels = ("the input",) if len(operands) == 1 else _LABELS
    phrases = []
    for label, operand in zip(labels, operands, strict=False):
        if operand.untyped_storage() is not overwritten:
            phrases += describe_operand(label, operand, shape, index)
    return phrases

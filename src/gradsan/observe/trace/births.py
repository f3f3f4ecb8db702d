"""Finds the op of a forward pass that first gives a NaN or an infinity. It reads every result, so it is slow."""

import math
import weakref
from types import FrameType
from typing import Any

import torch

from gradsan._torch import nodes
from gradsan.model.events import Birth
from gradsan.observe import stacks
from gradsan.observe.trace.operands import PLAIN, Op, items_in

_UNINITIALISED = frozenset(
    {"empty", "empty_like", "new_empty", "empty_strided", "new", "Tensor", "resize_"}
)
_MOST_OPERANDS = 3


def first_bad(tensor: torch.Tensor | None) -> tuple[int, ...] | None:
    """The index of its first NaN, or else of its first infinity."""
    if (
        tensor is None
        or not nodes.has_plain_data(tensor)
        or not (tensor.is_floating_point() or tensor.is_complex())
    ):
        return None
    values = tensor.detach() if tensor.element_size() > 1 else tensor.detach().float()
    if (finite := values.isfinite()).all():
        return None
    return tuple((nan if (nan := values.isnan()).any() else ~finite).nonzero()[0].tolist())


def described(
    label: str, tensor: torch.Tensor, shape: torch.Size, index: tuple[int, ...]
) -> list[str]:
    """What an operand was at one index of the result."""
    if tensor.numel() == 1 or tensor.shape == shape:
        return [f"{label} is {(tensor if tensor.numel() == 1 else tensor[index]).item():.6g}"]
    if tensor.is_floating_point() and tensor.numel():
        tensor = tensor if tensor.element_size() > 1 else tensor.float()
        return [f"{label} goes from {tensor.min().item():.6g} to {tensor.max().item():.6g}"]
    return []


class Births:
    def __init__(self) -> None:
        self._by_memory: weakref.WeakKeyDictionary[torch.UntypedStorage, Birth] = (
            weakref.WeakKeyDictionary()
        )
        self._meant: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Those with an infinity that the program spelled out, as a mask has."""
        self.latest: Birth | None = None
        """That of the last result that was not finite."""

    def of(self, tensor: torch.Tensor) -> Birth | None:
        memory = nodes.memory_of(tensor) if first_bad(tensor) is not None else None
        return None if memory is None else self._by_memory.get(memory)

    def read(self, name: str, op: Op, result: Any, frame: FrameType) -> None:
        written = [
            one
            for one, version in zip(op.tensors, op.versions, strict=True)
            if nodes.version(one) != version
        ]
        for output in written or [one for one in items_in([result]) if type(one) in PLAIN]:
            if (
                name not in _UNINITIALISED
                and name != "grad"
                and (index := first_bad(output)) is not None
            ):
                self._note(name, op, output.detach(), index, frame, is_in_place=bool(written))

    def _note(
        self,
        name: str,
        op: Op,
        output: torch.Tensor,
        index: tuple[int, ...],
        frame: FrameType,
        *,
        is_in_place: bool,
    ) -> None:
        memory, has_nan = output.untyped_storage(), bool(output[index].isnan())
        operands = [one.detach() for one in op.tensors if nodes.has_plain_data(one)]
        intact = [one for one in operands if not (is_in_place and one.untyped_storage() is memory)]
        bad = [one for one in operands if first_bad(one) is not None]
        spelled = [item for item in op.items if type(item) is float and not math.isfinite(item)]
        births = sorted(filter(None, map(self.of, bad)), key=lambda birth: birth.value != "NaN")
        is_masked = [one.untyped_storage() in self._meant for one in bad]
        if not births and not has_nan and (spelled or any(is_masked)):
            self._meant.add(memory)
            return
        if not births:
            labels = (
                ["the input"]
                if len(operands) == 1
                else ["the first operand", "the second", "the third"]
            )
            pairs = [
                (label, one)
                for label, one in zip(labels, operands, strict=False)
                if any(one is x for x in intact)
            ]
            values = [
                words
                for label, one in pairs
                for words in described(label, one, output.shape, index)
            ]
            strays = [
                one
                for one in intact
                if any(one is x for x in bad) and one.untyped_storage() not in self._meant
            ]
            value, stack = "NaN" if has_nan else "infinite", stacks.caller(frame)[0]
            birth = Birth(
                stack, name.strip("_"), value, values[:_MOST_OPERANDS], bool(strays or spelled)
            )
            births = [birth._replace(sequence=nodes.next_sequence())]
        self.latest = self._by_memory[memory] = births[0]

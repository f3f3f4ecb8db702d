"""What a traced call was given."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gradsan._torch import nodes

PLAIN = (Tensor, Parameter)
"""The types of tensor that are looked at. Reading a subclass would run the user's code."""
MOST_ITEMS = 64
LARGE = 20_000
"""A tensor with more values is large."""
_NOT_SEQUENCES = frozenset(map(id, (*PLAIN, int, float, bool, type(None))))
"""By id, since not every class can be hashed."""
_PLAIN_SEQUENCES = ("builtins", "torch.return_types")


def items_in(values: Iterable[Any], depth: int = 2) -> list[Any]:
    """The values, with the first items of lists and tuples in their place."""
    items: list[Any] = []
    for value in values:
        if not (depth and _is_plain_sequence(value)):
            items.append(value)
            continue
        room = max(MOST_ITEMS - len(items), 1)
        items += items_in(value[:room], depth - 1)
        if len(items) >= MOST_ITEMS and depth == 1:
            break
    return items


def _is_plain_sequence(value: object) -> bool:
    return issubclass(type(value), tuple | list) and type(value).__module__ in _PLAIN_SEQUENCES


def tensors_in(result: object) -> list[Tensor]:
    if type(result) is Tensor:
        return [result]
    return [item for item in items_in([result]) if type(item) in PLAIN]


class Op:
    """The operands of a call, as they were before it."""

    __slots__ = ("attached", "items", "tensors", "versions")

    def __init__(self, arguments: Sequence[Any]) -> None:
        is_flat = _NOT_SEQUENCES.issuperset(map(id, map(type, arguments)))
        self.items = arguments if is_flat else items_in(arguments)
        self.tensors: list[Tensor] = []
        self.versions: list[int] = []
        self.attached: list[Tensor] = []
        """The tensors that require grad."""
        for item in self.items:
            if type(item) is Tensor or type(item) is Parameter:
                self.tensors.append(item)
                self.versions.append(nodes.version(item))
                if item.requires_grad:
                    self.attached.append(item)

    def written(self) -> list[Tensor]:
        """For after the call."""
        written = []
        for tensor, version in zip(self.tensors, self.versions, strict=True):
            if nodes.version(tensor) != version:
                written.append(tensor)
        return written

    def behind(self, output: Tensor) -> "Op":
        """The operands that one of several outputs comes from.

        broadcast_tensors(), meshgrid() and atleast_2d() give a view of each operand, which owes
        nothing to the others.
        """
        memory = nodes.memory_of(output)
        if memory is None or len(self.tensors) < 2:
            return self
        for tensor, version in zip(self.tensors, self.versions, strict=True):
            if tensor.requires_grad != output.requires_grad:
                continue
            if nodes.memory_of(tensor) is memory and nodes.version(tensor) == version:
                return Op([tensor])
        return self

    @property
    def is_large(self) -> bool:
        if len(self.items) >= MOST_ITEMS:
            return True
        return bool(self.tensors) and self.tensors[0].numel() > LARGE


def constant_in(op: Op, *, may_be_rebuilt: bool) -> float | None:
    """The only float among the operands. With `may_be_rebuilt`, a constant tensor counts as one."""
    numbers: list[Any] = []
    for item in op.items:
        if issubclass(type(item), Real) and not issubclass(type(item), Integral):
            numbers.append(item)
    if may_be_rebuilt:
        numbers += filter(_is_readable_constant, op.tensors)
    return float(numbers[0]) if len(numbers) == 1 else None


def _is_readable_constant(tensor: torch.Tensor) -> bool:
    return not tensor.requires_grad and tensor.is_cpu and tensor.is_floating_point()


def is_literal_zero(name: str, op: Op, output: Tensor) -> bool:
    """Judged by the operands, since reading the output would wait for its device."""
    if name in ("zeros", "new_zeros"):
        return output.numel() == 1
    if name not in ("tensor", "new_tensor"):
        return False
    numbers = [item for item in op.items if type(item) is int or type(item) is float]
    return numbers == [0] and output.numel() == 1

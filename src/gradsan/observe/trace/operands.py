"""What a traced call was given."""

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import torch

from gradsan._torch import nodes

PLAIN = (torch.Tensor, torch.nn.Parameter)
"""Reading a subclass would run its code."""
MOST_ITEMS, LARGE = 64, 20_000
_SINGLE = frozenset(map(id, (*PLAIN, int, float, bool, type(None))))
_SEQUENCES = ("builtins", "torch.return_types")


def items_in(values: Iterable[Any], depth: int = 2) -> list[Any]:
    """The values, with the first items of lists and tuples in their place."""
    found: list[Any] = []
    for value in values:
        if depth and issubclass(type(value), tuple | list) and type(value).__module__ in _SEQUENCES:
            found += items_in(value[: max(MOST_ITEMS - len(found), 1)], depth - 1)
            if len(found) >= MOST_ITEMS and depth == 1:
                break
        else:
            found.append(value)
    return found


class Op:
    """The operands of a call, as they were before it."""

    __slots__ = ("attached", "items", "tensors", "versions")

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.items = (
            arguments if _SINGLE.issuperset(map(id, map(type, arguments))) else items_in(arguments)
        )
        self.tensors: list[torch.Tensor] = []
        self.attached: list[torch.Tensor] = []
        self.versions: list[int] = []
        for item in self.items:
            if type(item) is PLAIN[0] or type(item) is PLAIN[1]:
                self.tensors.append(item)
                self.versions.append(nodes.version(item))
                if item.requires_grad:
                    self.attached.append(item)

    def behind(self, output: torch.Tensor) -> "Op":
        """The operands that one of several outputs comes from.

        broadcast_tensors(), meshgrid() and atleast_2d() give a view of each operand, which owes nothing to the others.
        """
        memory = nodes.memory_of(output)
        if memory is None or len(self.tensors) < 2:
            return self
        for tensor, version in zip(self.tensors, self.versions, strict=True):
            is_alike = tensor.requires_grad == output.requires_grad
            if is_alike and nodes.memory_of(tensor) is memory and nodes.version(tensor) == version:
                return Op([tensor])
        return self

    @property
    def is_large(self) -> bool:
        return len(self.items) >= MOST_ITEMS or (
            bool(self.tensors) and self.tensors[0].numel() > LARGE
        )


def constant_in(op: Op, may_be_rebuilt: bool) -> float | None:
    """The one Python number among the operands, or the value of a tensor that may have been made from one."""
    others = [item for item in op.items if type(item) is not PLAIN[0] and type(item) is not int]
    found = [
        item
        for item in others
        if issubclass(type(item), Real) and not issubclass(type(item), Integral)
    ]
    if may_be_rebuilt:
        found += [
            one
            for one in op.tensors
            if not one.requires_grad and one.is_cpu and one.is_floating_point()
        ]
    return float(found[0]) if len(found) == 1 else None


def is_literal_zero(name: str, op: Op, output: torch.Tensor) -> bool:
    """Judged by the operands, since reading the output would wait for its device."""
    if name in ("tensor", "new_tensor"):
        numbers = [item for item in op.items if type(item) is int or type(item) is float]
        return numbers == [0] and output.numel() == 1
    return name in ("zeros", "new_zeros") and output.numel() == 1

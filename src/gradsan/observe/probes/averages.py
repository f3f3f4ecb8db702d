"""Reports a weight that is averaged with itself, in the steps that are traced."""

import sys
from contextlib import ExitStack
from typing import Any

import torch

from gradsan._torch import nodes
from gradsan.model.probed import SelfAverage
from gradsan.observe import stacks
from gradsan.observe.probes.base import Probe


class AverageProbe(Probe):
    events = (SelfAverage,)
    subject = "running averages"

    def install(self, undo: ExitStack) -> None:
        ops = ("add_", "lerp_", "_foreach_add_", "_foreach_lerp_")
        self.recorder.tracer.listeners |= dict.fromkeys(ops, self.guarded(self._note_blend))

    def _note_blend(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if "add" in name and not _is_a_share(options.get("alpha")):
            return
        tensors = list(filter(_is_readable, map(_first_of, arguments[:2])))
        if len(tensors) < 2 or not _are_the_same(*tensors):
            return
        for leaf, weight in self.recorder.optimizers.parameters().items():
            if nodes.has_plain_data(weight) and _are_the_same(weight, tensors[0]):
                self.emit(SelfAverage(stacks.users_stack(sys._getframe()), leaf))  # noqa: SLF001


def _is_a_share(alpha: object) -> bool:
    """A weight that is added to itself with a factor below zero is being decayed."""
    return isinstance(alpha, float) and 0 < alpha < 1


def _first_of(operand: Any) -> Any:
    """The _foreach ops take lists of tensors."""
    if isinstance(operand, list | tuple) and operand:
        return operand[0]
    return operand


def _is_readable(operand: object) -> bool:
    return isinstance(operand, torch.Tensor) and nodes.has_plain_data(operand)


def _are_the_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = first.shape == second.shape and first.stride() == second.stride()
    is_aligned = first.storage_offset() == second.storage_offset()
    return is_alike and is_aligned and nodes.storage_of(first) == nodes.storage_of(second)

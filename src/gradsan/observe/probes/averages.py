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
        share = options.get("alpha")
        if "add" in name and not (
            isinstance(share, float) and 0 < share < 1
        ):  # below zero, it is weight decay
            return
        firsts = [one[0] if isinstance(one, list | tuple) and one else one for one in arguments[:2]]
        tensors = [
            one for one in firsts if isinstance(one, torch.Tensor) and nodes.has_plain_data(one)
        ]
        if len(tensors) == 2 and _are_the_same(*tensors):
            for leaf, weight in self.recorder.optimizers.parameters().items():
                if nodes.has_plain_data(weight) and _are_the_same(weight, tensors[0]):
                    self.emit(SelfAverage(stacks.caller(sys._getframe())[0], leaf))  # noqa: SLF001


def _are_the_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = first.shape == second.shape and first.stride() == second.stride()
    is_aligned = first.storage_offset() == second.storage_offset()
    return is_alike and is_aligned and nodes.storage_of(first) == nodes.storage_of(second)

"""Reports weights that get another dtype or device after DDP has wrapped them."""

from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

from torch import nn

from gradsan._torch.wrapping import Afterwards
from gradsan.model.probed import Converted
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.probes.base import Probe

Forms = dict[int, tuple[object, object]]
"""The dtype and the device of each weight, by its id."""
_CONVERSIONS = ("to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type")


class ConversionProbe(Probe):
    events = (Converted,)
    subject = "conversions"

    def install(self, undo: ExitStack) -> None:
        self._undo = undo
        self._is_watching = False
        self.recorder.weights.on_replica.append(self.guarded(self._watch_conversions))

    def _watch_conversions(self) -> None:
        """Only a program that uses DDP pays for this."""
        if self._is_watching:
            return
        self._is_watching = True
        for name in _CONVERSIONS:
            self.intercept(self._undo, [nn.Module], name, self._begin)

    def _begin(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> Afterwards | None:
        if not arguments:
            return None
        return partial(self._end, _forms(arguments[0]), stacks.users_stack(frame))

    def _end(self, before: Forms, stack: Stack, module: nn.Module) -> None:
        changed = {leaf for leaf, form in _forms(module).items() if before.get(leaf, form) != form}
        for replica in self.history.replicas:
            leaves = changed & replica.names.keys()
            if leaves:
                self.emit(Converted(stack, replica, frozenset(leaves)))


def _forms(module: nn.Module) -> Forms:
    return {id(weight): (weight.dtype, weight.device) for weight in nn.Module.parameters(module)}

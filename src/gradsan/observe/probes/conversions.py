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


class ConversionProbe(Probe):
    events = (Converted,)
    subject = "conversions"

    def install(self, undo: ExitStack) -> None:
        self._undo: ExitStack | None = undo
        self.recorder.on_replica.append(self.guarded(self._watch_conversions))

    def _watch_conversions(self) -> None:
        if self._undo:
            undo, self._undo = self._undo, None
            for name in ("to", "cpu", "cuda", "float", "double", "half", "bfloat16", "type"):
                self.intercept(undo, [nn.Module], name, self._begin)

    def _begin(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> Afterwards | None:
        if not arguments:
            return None
        return partial(self._end, _forms(arguments[0]), stacks.users_stack(frame))

    def _end(self, before: Forms, stack: Stack, module: nn.Module) -> None:
        changed = {leaf for leaf, form in _forms(module).items() if before.get(leaf, form) != form}
        for replica in self.history.replicas:
            if leaves := changed & replica.names.keys():
                self.emit(Converted(stack, replica, frozenset(leaves)))


def _forms(module: nn.Module) -> Forms:
    return {id(weight): (weight.dtype, weight.device) for weight in nn.Module.parameters(module)}

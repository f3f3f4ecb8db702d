"""Reports a weight that is averaged with itself, in the steps that are traced."""

import math
import sys
from collections import deque
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from gradsan._torch import tensor_info
from gradsan.model.probed import SelfAverage
from gradsan.observe import stacks
from gradsan.observe.probes.base import Probe

_BLENDS = ("add_", "lerp_", "_foreach_add_", "_foreach_lerp_")


class _Share(NamedTuple):
    """A product such as `0.99 * weight`."""

    memory: object
    factor: float


class AverageProbe(Probe):
    events = (SelfAverage,)
    subject = "running averages"

    def install(self, undo: ExitStack) -> None:
        self._shares: deque[_Share] = deque(maxlen=2)
        self._leaves: dict[object, int] = {}
        self._indexed_at = -1
        self._listeners = self.recorder.tracer.listeners
        self._listeners |= dict.fromkeys(_BLENDS, self.guarded(self._note_blend))
        self._listeners["copy_"] = self.guarded(self._note_copy)

    def _note_blend(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # A weight that is added to itself with a factor below zero is being decayed.
        if "add" in name and not _is_a_share(options.get("alpha")):
            return
        if len(arguments) < 2:
            return
        averages, sources = map(_as_sequence, arguments[:2])
        for average, source in zip(averages, sources, strict=False):
            memory = _memory(average)
            if memory and memory == _memory(source):
                self._report(average, keeps_values="lerp" in name)

    def _note_copy(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Finds `slow.copy_(0.99 * slow + 0.01 * fast)`, from the second such copy on."""
        # Products are so common that they are listened to only in a program that copies.
        self._listeners.setdefault("mul", self.guarded(self._note_product))
        shares = list(self._shares)
        self._shares.clear()
        target = arguments[0]
        if len(shares) < 2:
            return
        first, second = shares
        is_whole = math.isclose(first.factor + second.factor, 1)
        if is_whole and first.memory == second.memory == _memory(target):
            self._report(target, keeps_values=True)

    def _note_product(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        match arguments:
            case (tensor, factor) if _is_a_share(factor) and (memory := _memory(tensor)):
                self._shares.append(_Share(memory, factor))

    def _report(self, average: torch.Tensor, *, keeps_values: bool) -> None:
        leaf = self._leaves_by_memory().get(_memory(average))
        if leaf is not None:
            stack = stacks.users_stack(sys._getframe())  # noqa: SLF001
            self.emit(SelfAverage(stack, leaf, keeps_values))

    def _leaves_by_memory(self) -> dict[object, int]:
        """Made once between two backward calls, since an average goes through every weight."""
        if self._indexed_at != self.history.begun:
            self._indexed_at = self.history.begun
            weights = self.recorder.optimizers.parameters().items()
            self._leaves = {_memory(weight): leaf for leaf, weight in weights}
        return self._leaves


def _is_a_share(factor: object) -> bool:
    return isinstance(factor, float) and 0 < factor < 1


def _as_sequence(operand: Any) -> Any:
    """The _foreach ops take lists of tensors."""
    return operand if isinstance(operand, list | tuple) else [operand]


def _memory(tensor: object) -> object | None:
    """Equal for two tensors that show the same elements, such as a weight and its .data."""
    if not isinstance(tensor, torch.Tensor) or not tensor_info.has_plain_data(tensor):
        return None
    return tensor_info.storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()

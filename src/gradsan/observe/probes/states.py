"""Reports a state_dict that is used after the weights, whose memory it shares, have trained on."""

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any, Literal

import torch
from torch import nn

from gradsan._torch import tensor_info
from gradsan._torch.wrapping import Afterwards, argument
from gradsan.model.probed import LiveStateUsed
from gradsan.model.site import Stack
from gradsan.model.tables import bound_by_line
from gradsan.observe import stacks
from gradsan.observe.probes.base import Probe

_MOST_ENTRIES = 10_000


@dataclass
class _Taken:
    """One tensor stands for the whole state: that of the model's first trained weight."""

    tensor: weakref.ref[torch.Tensor]
    leaf: int
    stack: Stack
    step: int
    calls: int
    """How many backward calls had begun."""
    was_overwritten: bool = False


class StateProbe(Probe):
    events = (LiveStateUsed,)
    subject = "saved states"

    def install(self, undo: ExitStack) -> None:
        self._taken: dict[int, _Taken] = {}
        self._times: Counter[Stack] = Counter()
        self.intercept(undo, [nn.Module], "state_dict", self._taking_begins)
        self.intercept(undo, [nn.Module], "load_state_dict", self._loading_begins)
        self.intercept(undo, [torch, torch.serialization], "save", self._saving_begins)

    def _taking_begins(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> Afterwards | None:
        # PyTorch calls it again for each inner module, and passes options when it does.
        is_outermost = len(arguments) == 1 and not options
        if not is_outermost:
            return None
        return partial(self._note_state, arguments[0], stacks.users_stack(frame))

    def _note_state(self, model: nn.Module, stack: Stack, state: Any) -> None:
        name, weight = _first_trained(model)
        tensor = state.get(name) if isinstance(state, dict) else None
        if weight is None or type(tensor) is not torch.Tensor:
            return
        bound_by_line(self._times)
        self._times[stack] += 1
        reference = weakref.ref(tensor, partial(self._taken.pop, id(tensor)))
        step = self._current_step()
        self._taken[id(tensor)] = _Taken(reference, id(weight), stack, step, self.history.begun)

    def _current_step(self) -> int:
        """Each call that is only logged so far is taken to be one more step."""
        calls = self.history.calls
        counted = calls[-1].index + 1 if calls else 0
        return self.history.step + self.history.begun - counted

    def _loading_begins(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> None:
        state = argument(arguments, options, 1, "state_dict")
        for taken in self._outdated_in(state):
            is_own = taken.leaf in map(id, nn.Module.parameters(arguments[0]))
            self._report(taken, "loaded back" if is_own else "loaded", frame)
        if self._taken and arguments:
            self._note_overwritten(arguments[0], state)

    def _note_overwritten(self, model: nn.Module, state: object) -> None:
        """Loading another state spoils a kept one, as when averaged weights are swapped in."""
        _, weight = _first_trained(model)
        given = set(map(id, _values_in(state, depth=1)))
        for key, taken in list(self._taken.items()):
            if taken.leaf == id(weight) and key not in given:
                taken.was_overwritten = True

    def _saving_begins(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> None:
        for taken in self._outdated_in(argument(arguments, options, 0, "obj")):
            self._report(taken, "saved", frame)

    def _report(
        self, taken: _Taken, use: Literal["loaded back", "loaded", "saved"], frame: FrameType
    ) -> None:
        times = self._times[taken.stack]
        self.emit(LiveStateUsed(taken.stack, taken.step, times, stacks.users_stack(frame), use))

    def _outdated_in(self, state: object) -> list[_Taken]:
        if not any(map(self._may_have_changed, list(self._taken.values()))):
            return []
        outdated = []
        for value in islice(_values_in(state, depth=3), _MOST_ENTRIES):
            taken = self._taken.get(id(value))
            if taken and self._has_changed(taken):
                outdated.append(taken)
        return outdated

    def _may_have_changed(self, taken: _Taken) -> bool:
        return taken.was_overwritten or taken.calls < self.history.begun

    def _has_changed(self, taken: _Taken) -> bool:
        self.recorder.settle()
        optimizers = self.recorder.optimizers
        weight = optimizers.parameters().get(taken.leaf)
        tensor = taken.tensor()
        if (
            weight is None
            or tensor is None
            or tensor_info.storage_of(weight) != tensor_info.storage_of(tensor)
        ):
            return False
        if taken.was_overwritten:
            return True
        owners = optimizers.owners()[taken.leaf]
        return any(update.optimizer in owners for update in self.history.updates_since(taken.calls))


def _first_trained(model: nn.Module) -> tuple[str, torch.Tensor | None]:
    for name, weight in nn.Module.named_parameters(model):
        if weight.requires_grad:
            return name, weight
    return "", None


def _values_in(value: object, depth: int) -> Iterator[object]:
    if not (depth and isinstance(value, dict | list | tuple)):
        yield value
        return
    for item in list(dict.values(value) if isinstance(value, dict) else value)[:_MOST_ENTRIES]:
        yield from _values_in(item, depth - 1)

"""Reports a state_dict that is used after the weights, whose memory it shares, have been trained further."""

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

from gradsan._torch import compiler, nodes
from gradsan._torch.wrapping import Afterwards
from gradsan.model.probed import LiveStateUsed
from gradsan.model.site import Stack
from gradsan.observe import stacks
from gradsan.observe.probes.base import Probe

_MOST_ENTRIES, _MOST_LINES = 10_000, 1000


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
        if (
            len(arguments) != 1 or options or compiler.is_tracing()
        ):  # PyTorch passes options for each inner module
            return None
        return partial(self._note_state, arguments[0], stacks.users_stack(frame))

    def _note_state(self, model: nn.Module, stack: Stack, state: Any) -> None:
        trained = (pair for pair in nn.Module.named_parameters(model) if pair[1].requires_grad)
        name, weight = next(trained, ("", None))
        tensor = state.get(name) if isinstance(state, dict) else None
        if weight is None or type(tensor) is not torch.Tensor:
            return
        if len(self._times) > _MOST_LINES:
            self._times.clear()
        self._times[stack] += 1
        reference = weakref.ref(tensor, partial(self._taken.pop, id(tensor)))
        step = (
            self.history.step
            + self.history.begun
            - (self.history.calls[-1].index + 1 if self.history.calls else 0)
        )
        self._taken[id(tensor)] = _Taken(reference, id(weight), stack, step, self.history.begun)

    def _loading_begins(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> None:
        state = arguments[1] if len(arguments) > 1 else options.get("state_dict")
        for taken in self._outdated_in(state):
            is_own = taken.leaf in map(id, nn.Module.parameters(arguments[0]))
            self._report(taken, "loaded back" if is_own else "loaded", frame)
        if self._taken and arguments:
            self._note_overwritten(arguments[0], state)

    def _note_overwritten(self, model: nn.Module, state: object) -> None:
        """As a backup is, when averaged weights are swapped in for a validation."""
        first = next(
            (id(weight) for weight in nn.Module.parameters(model) if weight.requires_grad), None
        )
        given = set(map(id, _values_in(state, depth=1)))
        for key, taken in list(self._taken.items()):
            if taken.leaf == first and key not in given:
                taken.was_overwritten = True

    def _saving_begins(
        self, arguments: list[Any], options: dict[str, Any], frame: FrameType
    ) -> None:
        for taken in self._outdated_in(arguments[0] if arguments else options.get("obj")):
            self._report(taken, "saved", frame)

    def _report(
        self, taken: _Taken, use: Literal["loaded back", "loaded", "saved"], frame: FrameType
    ) -> None:
        self.emit(
            LiveStateUsed(
                taken.stack, taken.step, self._times[taken.stack], stacks.users_stack(frame), use
            )
        )

    def _outdated_in(self, state: object) -> list[_Taken]:
        if not any(
            one.was_overwritten or one.calls < self.history.begun
            for one in list(self._taken.values())
        ):
            return []
        found = [
            self._taken.get(id(value))
            for value in islice(_values_in(state, depth=3), _MOST_ENTRIES)
        ]
        return [taken for taken in found if taken and self._has_changed(taken)]

    def _has_changed(self, taken: _Taken) -> bool:
        self.recorder.settle()
        optimizers = self.recorder.optimizers
        weight, tensor = optimizers.parameters().get(taken.leaf), taken.tensor()
        if weight is None or tensor is None or nodes.storage_of(weight) != nodes.storage_of(tensor):
            return False
        owners = optimizers.owners()[taken.leaf]
        return taken.was_overwritten or any(
            update.optimizer in owners for update in self.history.updates_since(taken.calls)
        )


def _values_in(value: object, depth: int) -> Iterator[object]:
    if not (depth and isinstance(value, dict | list | tuple)):
        yield value
        return
    for item in list(dict.values(value) if isinstance(value, dict) else value)[:_MOST_ENTRIES]:
        yield from _values_in(item, depth - 1)

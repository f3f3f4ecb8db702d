"""The program's weights, and sketches of their values and gradients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch.nn import Module, Parameter

from gradsan._torch import shards, tensor_info
from gradsan.compare.recording import naming, sketching
from gradsan.model.recording import FLOAT32, SKETCH_SIZE, Sketch, Weight


def precision_of(tensor: torch.Tensor) -> float:
    """Float64 counts as float32, since such a program often has float32 constants and data."""
    return max(torch.finfo(tensor.dtype).eps, FLOAT32) if tensor.is_floating_point() else FLOAT32


@dataclass
class LiveWeight:
    name: str
    holder: torch.Tensor
    """The parameter that has its values."""
    own_share: Callable[[torch.Tensor], torch.Tensor] | None = None
    """For a shard: gives this rank's share of the whole values, or of the whole gradient."""
    settled: Sketch = field(default_factory=list)
    """Its values after the last update that was recorded."""
    has_moved: bool = False

    def whole(self, values: torch.Tensor) -> torch.Tensor:
        return self.own_share(values) if self.own_share else values

    def values(self) -> Sketch:
        return sketching.sketch(self.whole(self.holder))

    def gradient(self, given: torch.Tensor | None = None) -> Sketch | None:
        gradient = given
        if gradient is None and self.holder.is_leaf:
            gradient = self.holder.grad
        if gradient is None:
            return None
        return sketching.sketch(self.whole(gradient))


class Weights:
    """Keeps the weights themselves alive, which is harmless in a trial, and never copies one."""

    def __init__(self) -> None:
        self.module_names: dict[int, str] = {}
        self.held: set[int] = set()
        """The ids of the weights that an optimizer has."""
        self.used: set[int] = set()
        """The ids of the parameters that an op has been given."""
        self._by_holder: dict[int, list[LiveWeight]] = {}
        self._names: set[str] = set()
        self._news: dict[str, Weight] = {}

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Other leaves that require a gradient are inputs, unless there is no optimizer at all."""
        if isinstance(tensor, Parameter) or id(tensor) in self.held:
            return True
        if self.held or not tensor.requires_grad:
            return False
        # is_leaf raises for a view that was made under no_grad.
        is_view = tensor_info.base_of(tensor) is not tensor
        return not is_view and tensor.is_leaf

    def held_by(self, holders: Iterable[torch.Tensor], frame: FrameType) -> list[LiveWeight]:
        """The weights in these parameters.

        For a new parameter, the rest of its model is noted too: frozen weights shape gradients.
        """
        given = {id(holder): holder for holder in holders}
        unknown = {key: holder for key, holder in given.items() if key not in self._by_holder}
        if unknown:
            self._take_over(unknown, given)
            self._discover(unknown, frame)
        weights = []
        for key in given:
            weights += self._by_holder[key]
        return weights

    def follow(self, leaves: list[torch.Tensor], frame: FrameType) -> None:
        """A new leaf is the weight whose variable it has taken."""
        new = [leaf for leaf in leaves if id(leaf) not in self._by_holder]
        if not new:
            return
        by_name = {weight.name: weight for weight in self._all()}
        variables = naming.Variables(frame)
        for leaf in new:
            weight = by_name.get(variables.name_of(leaf))
            if weight is None or weight.holder.shape != leaf.shape:
                continue
            is_still_used = any(weight.holder is other for other in leaves)
            if not is_still_used:
                self._hand_over(weight, leaf)

    def _take_over(self, unknown: dict[int, torch.Tensor], in_use: dict[int, torch.Tensor]) -> None:
        """A model that is rebuilt and loads its weights, as on resuming, continues the old one."""
        idle_by_values = {}
        for weight in self._all():
            is_idle = weight.has_moved and id(weight.holder) not in in_use
            if is_idle and weight.own_share is None:
                idle_by_values[tuple(weight.settled)] = weight
        if not idle_by_values:
            return
        for holder in filter(tensor_info.has_plain_data, unknown.values()):
            predecessor = idle_by_values.pop(tuple(sketching.sketch(holder)), None)
            if predecessor:
                self._hand_over(predecessor, holder)

    def _hand_over(self, weight: LiveWeight, holder: torch.Tensor) -> None:
        del self._by_holder[id(weight.holder)]
        self.held.discard(id(weight.holder))
        weight.holder = holder
        self._by_holder[id(holder)] = [weight]

    def _all(self) -> list[LiveWeight]:
        return [weight for weights in self._by_holder.values() for weight in weights]

    def names_of(self, holder: int) -> list[str]:
        return [weight.name for weight in self._by_holder.get(holder, ())]

    def take_news(self) -> dict[str, Weight]:
        news = self._news
        self._news = {}
        return news

    def _discover(self, wanted: dict[int, torch.Tensor], frame: FrameType) -> None:
        living = naming.all_modules()
        variables = naming.Variables(frame)
        modules = naming.name_modules(living, variables, self.held | wanted.keys(), self.used)
        self.module_names |= {id(module): name for name, module in modules.items()}
        self._add_flat_parts(living)
        for path, module in modules.items():
            for attribute, parameter in Module.named_parameters(module, recurse=False):
                if id(parameter) not in self._by_holder and _is_readable(parameter):
                    self._add(_joined(path, attribute), parameter)
        for key, holder in wanted.items():
            if key not in self._by_holder and _is_readable(holder):
                self._add(variables.name_of(holder), holder)
            self._by_holder.setdefault(key, [])

    def _add_flat_parts(self, modules: list[Module]) -> None:
        """FSDP may keep the values of many weights in one flat parameter."""
        known = set(self._by_holder)
        for module in modules:
            for part in shards.flat_parts(module):
                if id(part.holder) not in known:
                    name = _joined(self.module_names.get(id(part.owner), ""), part.attribute)
                    self._add(name, part.holder, part.own_share)

    def _add(
        self,
        name: str,
        holder: torch.Tensor,
        own_share: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        if name in self._names:
            name = f"{name} #{len(self._names)}"
        self._names.add(name)
        if tensor_info.is_dtensor(holder):
            own_share = shards.own_share
        weight = LiveWeight(name, holder, own_share)
        self._by_holder.setdefault(id(holder), []).append(weight)
        values = weight.whole(holder)
        weight.settled = sketching.sketch(values) if values.numel() else [0.0] * SKETCH_SIZE
        self._news[name] = Weight(
            list(values.shape),
            weight.settled,
            squares=sketching.squares(values),
            precision=precision_of(holder),
            is_frozen=not holder.requires_grad,
            is_shard=weight.own_share is not None,
        )


def _is_readable(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    if tensor_info.is_dtensor(tensor) or tensor.layout is not torch.strided:
        return True
    return tensor_info.storage_of(tensor)[1] > 0


def _joined(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute

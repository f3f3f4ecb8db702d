"""The program's weights, and sketches of their values and gradients."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch.nn import Module, Parameter

from gradsan._torch import nodes, shards
from gradsan.compare.recording import naming, sketching
from gradsan.model.recording import FLOAT32, SKETCH_SIZE, Sketch, Weight


def precision_of(tensor: torch.Tensor) -> float:
    """Float64 counts as float32, since a program in it often has constants and data in that."""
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
        gradient = self.holder.grad if given is None and self.holder.is_leaf else given
        return None if gradient is None else sketching.sketch(self.whole(gradient))


class Weights:
    """It holds the weights themselves, which a trial may do, and never a copy."""

    def __init__(self) -> None:
        self.module_names: dict[int, str] = {}
        self.held: set[int] = set()
        """The ids of those that an optimizer has."""
        self.used: set[int] = set()
        """The ids of the parameters that an op has been given."""
        self._by_holder: dict[int, list[LiveWeight]] = {}
        self._names: set[str] = set()
        self._news: dict[str, Weight] = {}

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Any other leaf that requires a gradient is an input, unless the program has no optimizer at all."""
        if isinstance(tensor, Parameter) or id(tensor) in self.held:
            return True
        is_view = (
            nodes.base_of(tensor) is not tensor
        )  # is_leaf raises for one that was made under no_grad
        return not self.held and tensor.requires_grad and not is_view and tensor.is_leaf

    def held_by(self, holders: Iterable[torch.Tensor], frame: FrameType) -> list[LiveWeight]:
        """The first time, all other weights of their models are noted too, since a frozen one shapes the gradients."""
        given = {id(holder): holder for holder in holders}
        if unknown := {key: holder for key, holder in given.items() if key not in self._by_holder}:
            self._take_over(unknown, given)
            self._discover(unknown, frame)
        return [weight for key in given for weight in self._by_holder[key]]

    def follow(self, leaves: list[torch.Tensor], frame: FrameType) -> None:
        """A new leaf is the weight whose variable it has taken."""
        new = [leaf for leaf in leaves if id(leaf) not in self._by_holder]
        by_name = {weight.name: weight for weight in self._all()} if new else {}
        variables = naming.Variables(frame)
        for leaf in new:
            weight = by_name.get(variables.name_of(leaf))
            if (
                weight
                and weight.holder.shape == leaf.shape
                and not any(weight.holder is one for one in leaves)
            ):
                self._hand_over(weight, leaf)

    def _take_over(self, unknown: dict[int, torch.Tensor], in_use: dict[int, torch.Tensor]) -> None:
        """A model that is built anew and loads the weights, as when a run resumes, goes on where the old one was."""
        idle = [
            weight for weight in self._all() if id(weight.holder) not in in_use and weight.has_moved
        ]
        by_values = {tuple(weight.settled): weight for weight in idle if weight.own_share is None}
        for holder in unknown.values() if by_values else ():
            if nodes.has_plain_data(holder) and (
                weight := by_values.pop(tuple(sketching.sketch(holder)), None)
            ):
                self._hand_over(weight, holder)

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
        news, self._news = self._news, {}
        return news

    def _discover(self, wanted: dict[int, torch.Tensor], frame: FrameType) -> None:
        living, variables = naming.all_modules(), naming.Variables(frame)
        modules = naming.name_modules(living, variables, self.held | wanted.keys(), self.used)
        self.module_names |= {id(module): name for name, module in modules.items()}
        flat_parts = [part for module in living for part in shards.flat_parts(module)]
        flattened = {id(part.holder) for part in flat_parts} - self._by_holder.keys()
        for part in flat_parts:
            if id(part.holder) in flattened:
                name = _joined(self.module_names.get(id(part.owner), ""), part.attribute)
                self._add(name, part.holder, part.own_share)
        for path, module in modules.items():
            for attribute, parameter in Module.named_parameters(module, recurse=False):
                if id(parameter) not in self._by_holder and _is_readable(parameter):
                    self._add(_joined(path, attribute), parameter)
        for key, holder in wanted.items():
            if key not in self._by_holder and _is_readable(holder):
                self._add(variables.name_of(holder), holder)
            self._by_holder.setdefault(key, [])

    def _add(
        self,
        name: str,
        holder: torch.Tensor,
        own_share: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        if name in self._names:
            name = f"{name} #{len(self._names)}"
        self._names.add(name)
        weight = LiveWeight(
            name, holder, shards.own_share if shards.is_distributed(holder) else own_share
        )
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
    is_dense = tensor.layout is torch.strided
    return shards.is_distributed(tensor) or not is_dense or nodes.storage_of(tensor)[1] > 0


def _joined(path: str, attribute: str) -> str:
    return f"{path}.{attribute}" if path else attribute

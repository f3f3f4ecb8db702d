"""One run of one op, as the tracer sees it. Executions point to those of their operands, and to no tensor."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from gradsan._torch import module_calls
from gradsan.compare.recording import sketching
from gradsan.model.recording import Place, Summary
from gradsan.observe import stacks
from gradsan.source.ownership import is_plumbing

_TOKEN_BUCKETS = 31
_LOSSES_OVER_CLASSES = ("cross_entropy_loss", "nll_loss_nd", "nll_loss")
_DIVISIONS = ("div", "__truediv__", "true_divide")


class Sums(NamedTuple):
    """A Summary whose numbers are still on the device."""

    elements: int
    numbers: torch.Tensor

    def read(self) -> Summary:
        return Summary(self.elements, *self.numbers.tolist())


def sums_of(tensors: list[torch.Tensor], *, without_masks: bool = False) -> Sums:
    numbers = [sketching.sums(tensor, without_masks=without_masks) for tensor in tensors]
    total = numbers[0] if len(numbers) == 1 else sum(one.to(numbers[0].device) for one in numbers)
    return Sums(sum(tensor.numel() for tensor in tensors), torch.as_tensor(total))


@dataclass(eq=False, slots=True)
class Execution:
    name: str
    key: tuple[object, ...]
    """The same for each run of this op, in whichever part of the batch."""
    place: Place
    module: int | None
    order: int
    operands: list["Execution"]
    weights: list[int]
    has_data: bool
    """False if it was computed from weights alone."""
    is_scalar: bool = False
    is_tracked: bool = False
    is_cut: bool = False
    is_custom: bool = False
    is_inside_custom: bool = False
    result: Sums | None = None
    part_size: torch.Tensor | float | None = None
    data: Sums | None = None
    tokens: torch.Tensor | None = None
    gradients: list[Sums] = field(default_factory=list)
    """Those of the backward call under way."""
    counted_in: int = 0
    """The last update whose table it was added to."""


class Location(NamedTuple):
    place: Place
    module: int | None
    key: tuple[object, ...]


def locate(frame: FrameType) -> Location:
    """The nearest line outside PyTorch. That may be a library's: a line such as trainer.train() would say nothing."""
    outside = frame
    while outside.f_back and is_plumbing(outside.f_globals.get("__name__") or ""):
        outside = outside.f_back
    site = stacks.site_at(outside.f_code, outside.f_lasti)
    line = linecache.getline(site.file, site.line)
    module, is_pytorchs = module_calls.innermost(frame, before=outside)
    inside_pytorch = None if outside is frame else stacks.place_of(frame)
    # By its text, since a program may have the same line twice, as in the two branches around DDP's no_sync().
    indentation = len(line) - len(line.lstrip())
    span = (
        line.strip() or site.line,
        (site.column or 0) - indentation,
        (site.end_column or 0) - indentation,
    )
    return Location(
        Place(site, line.strip()), module, (module, inside_pytorch, None if is_pytorchs else span)
    )


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            found += tensors_in(value)
    return found


def part_size(name: str, arguments: tuple[Any, ...]) -> torch.Tensor | float | None:
    """For an op that gives one number: how many items it may be the mean of."""
    other = arguments[1] if len(arguments) > 1 else None
    if (
        name in _LOSSES_OVER_CLASSES
        and isinstance(other, torch.Tensor)
        and not other.is_floating_point()
    ):
        return (other >= 0).sum()
    if name in _DIVISIONS and isinstance(other, torch.Tensor):
        return None if other.requires_grad else other.detach().sum()
    if name in _DIVISIONS and isinstance(other, int | float):
        return other
    is_mean = name == "mean" or "loss" in name or "entropy" in name
    return arguments[0].numel() if is_mean and isinstance(arguments[0], torch.Tensor) else None


def token_counts(indices: torch.Tensor) -> torch.Tensor:
    """Padding fills only one bucket, so batches that are padded to other lengths can still be told to be the same."""
    return torch.bincount(indices.reshape(-1).long() % _TOKEN_BUCKETS, minlength=_TOKEN_BUCKETS)


def are_positions(indices: torch.Tensor) -> bool:
    """Those of a position embedding count upwards, and depend on the padding."""
    return (
        indices.ndim > 0
        and indices.shape[-1] > 1
        and float((indices.diff() == 1).float().mean()) > 0.5
    )

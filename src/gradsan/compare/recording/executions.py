"""One run of one op. It points to the executions of its operands, and keeps no activation alive."""

import linecache
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch

from gradsan._torch import module_calls
from gradsan.compare.recording import sketching
from gradsan.model.recording import SourceLine, Summary
from gradsan.model.site import Site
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
    total = sketching.sums(tensors[0], without_masks=without_masks)
    for tensor in tensors[1:]:
        total = total + sketching.sums(tensor, without_masks=without_masks).to(total.device)
    return Sums(sum(tensor.numel() for tensor in tensors), total)


@dataclass(eq=False, slots=True)
class Execution:
    name: str
    key: tuple[object, ...]
    """The same for each run of this op, in whichever part of the batch."""
    place: SourceLine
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
    """What the backward call under way has sent to its results."""
    counted_in: int = 0
    """The last update whose table it was added to."""


class Location(NamedTuple):
    place: SourceLine
    module: int | None
    key: tuple[object, ...]


def locate(frame: FrameType) -> Location:
    """The nearest line outside PyTorch, even a library's: `trainer.train()` would say nothing."""
    outside = frame
    while outside.f_back and is_plumbing(outside.f_globals.get("__name__") or ""):
        outside = outside.f_back
    site = stacks.site_at(outside.f_code, outside.f_lasti)
    line = linecache.getline(site.file, site.line)
    module, is_pytorchs = module_calls.innermost(frame, before=outside)
    inside_pytorch = None if outside is frame else stacks.place_of(frame)
    span = None if is_pytorchs else _span_by_text(site, line)
    return Location(SourceLine(site, line.strip()), module, (module, inside_pytorch, span))


def _span_by_text(site: Site, line: str) -> tuple[object, ...]:
    """A program may have one line twice, as in the two branches around DDP's no_sync()."""
    indentation = len(line) - len(line.lstrip())
    start = (site.column or 0) - indentation
    end = (site.end_column or 0) - indentation
    return line.strip() or site.line, start, end


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            tensors += tensors_in(value)
    return tensors


def part_size(name: str, arguments: tuple[Any, ...]) -> torch.Tensor | float | None:
    """For an op that gives one number: how many items it may be the mean of."""
    second = arguments[1] if len(arguments) > 1 else None
    if isinstance(second, torch.Tensor):
        if name in _LOSSES_OVER_CLASSES and not second.is_floating_point():
            return (second >= 0).sum()  # targets that are ignored are negative, as a rule
        if name in _DIVISIONS:
            return None if second.requires_grad else second.detach().sum()
    if name in _DIVISIONS and isinstance(second, int | float):
        return second
    is_mean = name == "mean" or "loss" in name or "entropy" in name
    if is_mean and isinstance(arguments[0], torch.Tensor):
        return arguments[0].numel()
    return None


def token_counts(indices: torch.Tensor) -> torch.Tensor:
    """A histogram. Padding fills only one bucket, so batches padded otherwise still match."""
    return torch.bincount(indices.reshape(-1).long() % _TOKEN_BUCKETS, minlength=_TOKEN_BUCKETS)


def are_positions(indices: torch.Tensor) -> bool:
    """The indices of a position embedding count upwards, and depend on the padding."""
    if indices.ndim == 0 or indices.shape[-1] <= 1:
        return False
    counts_up = indices.diff() == 1
    return float(counts_up.float().mean()) > 0.5

"""Measuring gradients and weights."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from gradsan._torch import nodes

_MOST_COPIED = 65_536


class Reading(NamedTuple):
    """Of one parameter's gradient."""

    norm: float
    zeros: int
    values: int


class Excerpt(NamedTuple):
    """A copy of evenly spread values of a parameter."""

    values: torch.Tensor
    stride: int
    """For how many values each stands."""

    @property
    def norm(self) -> float:
        return norm_of(self.values) * math.sqrt(self.stride)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor. Asking for the whole would wait for other ranks."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """The values that it stores, as an ordinary tensor."""
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.layout is torch.strided:
        return tensor
    if tensor.is_sparse:
        tensor = tensor.coalesce()
    return tensor.values()


def norm_of(values: torch.Tensor) -> float:
    """It scales first, since the squares of a vanishing or exploding gradient leave float32."""
    if not values.numel():
        return 0.0
    if values.element_size() <= 2:
        values = values.float()
    sizes = values.abs()
    largest = float(sizes.max())
    if not 0 < largest < math.inf:
        return largest
    return float(sizes.div_(largest).square_().sum().sqrt()) * largest


def read(
    parameters: Iterable[torch.Tensor],
    gradient_of: Callable[[torch.Tensor], torch.Tensor | None],
    scale: float = 1.0,
) -> dict[int, Reading]:
    readings = {}
    for parameter in parameters:
        gradient = gradient_of(parameter)
        if gradient is not None and not gradient.is_meta:
            whole = _local(gradient)
            values = values_of(whole)
            zeros = whole.numel() - int(torch.count_nonzero(values))
            readings[id(parameter)] = Reading(norm_of(values) / scale, zeros, whole.numel())
    return readings


def excerpt(parameter: torch.Tensor) -> Excerpt:
    values = _local(parameter)
    if not nodes.has_plain_data(values):
        return Excerpt(torch.zeros(0, device="cpu"), 1)
    stride = values.numel() // _MOST_COPIED | 1
    while math.gcd(stride, values.numel()) > 1:  # or it would take only some of the columns
        stride += 2
    dtype = torch.promote_types(values.dtype, torch.float32)
    return Excerpt(values.reshape(-1)[::stride].to("cpu", dtype, copy=True), stride)

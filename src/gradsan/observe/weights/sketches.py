"""A few numbers that stand for a gradient, so that two runs can be compared without a copy."""

import torch

from gradsan._torch import nodes
from gradsan.model.trial import Sketch

_FOLDS = 11
"""A prime, so that few shapes line up with it: the rows of many gradients add up to zero."""


def sketch(tensor: torch.Tensor) -> Sketch:
    values = tensor.detach()
    values = values.to_dense() if values.is_sparse else values
    if not nodes.has_plain_data(values):
        return Sketch()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    flat = (values if values.dtype == torch.float64 else values.float()).reshape(-1)
    whole = len(flat) // _FOLDS * _FOLDS
    sums = flat[:whole].reshape(-1, _FOLDS).sum(0)
    sums[: len(flat) - whole] += flat[whole:]
    return Sketch(sums.tolist(), flat.norm().item())


def is_coarse(tensor: torch.Tensor) -> bool:
    return tensor.device.type != "cpu" or tensor.element_size() < 4

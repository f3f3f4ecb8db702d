"""Finding a NaN or an infinity in a tensor, and saying what the operands were there."""

import torch

from gradsan._torch import nodes

Index = tuple[int, ...]


def first_nonfinite(tensor: torch.Tensor | None) -> Index | None:
    """The index of its first NaN, or else of its first infinity."""
    if tensor is None or not nodes.has_plain_data(tensor):
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    values = _widened(tensor.detach())
    is_finite = values.isfinite()
    if is_finite.all():
        return None
    is_nan = values.isnan()
    wanted = is_nan if is_nan.any() else ~is_finite
    return tuple(wanted.nonzero()[0].tolist())


def has_nonfinite(tensor: torch.Tensor | None) -> bool:
    return first_nonfinite(tensor) is not None


def word_for(tensor: torch.Tensor, index: Index) -> str:
    return "NaN" if tensor[index].isnan() else "infinite"


def describe_operand(
    label: str, tensor: torch.Tensor, shape: torch.Size, index: Index
) -> list[str]:
    """What an operand was at one index of a result with this shape, if that can be said."""
    if tensor.numel() == 1:
        return [f"{label} is {tensor.item():.6g}"]
    if tensor.shape == shape:
        return [f"{label} is {tensor[index].item():.6g}"]
    if not tensor.is_floating_point() or not tensor.numel():
        return []
    values = _widened(tensor)
    return [f"{label} goes from {values.min().item():.6g} to {values.max().item():.6g}"]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has hardly any ops for 8-bit floats."""
    return tensor if tensor.element_size() > 1 else tensor.float()

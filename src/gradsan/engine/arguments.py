"""Checking what callers pass."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from gradsan._torch import nodes


class GraphError(RuntimeError, ValueError):
    """A tensor cannot be used as asked. PyTorch raises RuntimeError there, so this is one too."""


def tensor(value: object, name: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        hint = "; .item() and float() leave the graph behind" if isinstance(value, float) else ""
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}{hint}")
    return value


def tensors(
    value: object, name: str, *, may_be_empty: bool = False, need_graph: bool = True
) -> list[Any]:
    """One tensor or GradientEdge, or several."""
    if isinstance(value, torch.Tensor | GradientEdge | str) or not isinstance(value, Iterable):
        named = [(name, value)]
    else:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        named = [(f"{name}[{key!r}]", item) for key, item in items]
    if not named and not may_be_empty:
        raise GraphError(f"{name} is empty: pass at least one tensor")
    for label, item in named:
        if isinstance(item, GradientEdge):
            continue
        if not tensor(item, label).requires_grad and need_graph:
            raise GraphError(
                f"{label} has no graph: it does not require grad and does not have a grad_fn."
                " It was detached, made under no_grad,"
                " or computed from tensors that need no gradient"
            )
    return [item for _, item in named]


def model(value: object) -> torch.nn.Module:
    if not isinstance(value, torch.nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(value).__name__}")
    return value


def seeds(outputs: list[Any], given: object) -> list[torch.Tensor]:
    """The gradient that each output starts with."""
    if given is None:
        given = [None] * len(outputs)
    gradients = list(given) if isinstance(given, list | tuple) else [given]
    if len(gradients) != len(outputs):
        raise GraphError(
            f"there are {len(outputs)} outputs but {len(gradients)} gradients for them"
        )
    return list(map(_seed, outputs, gradients))


def _seed(output: Any, gradient: object) -> torch.Tensor:
    if isinstance(output, GradientEdge):
        form = nodes.output_forms(output.node)[output.output_nr]
        like = torch.empty((), dtype=form.dtype, device=form.device).expand(form.shape)
    else:
        like = tensor(output, "an output")
    shape = "nested" if like.is_nested else list(like.shape)
    if gradient is None:
        if like.numel() != 1 or like.is_complex():
            raise GraphError(
                f"an output of shape {shape} and type {like.dtype} is no real scalar, so it needs a"
                " gradient: pass grad_outputs, or reduce it with .sum()"
            )
        return torch.ones_like(like)
    seed = tensor(gradient, "a gradient")
    if not seed.is_nested and list(seed.shape) != shape:
        raise GraphError(
            f"a gradient of shape {list(seed.shape)} does not fit an output of {shape}"
        )
    return seed

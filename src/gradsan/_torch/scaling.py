"""By how much a GradScaler has multiplied gradients."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler, OptState
from torch.compiler import is_dynamo_compiling

from gradsan._torch import compiler
from gradsan._torch.patches import replace


def is_in_use(scaler: GradScaler) -> bool:
    return scaler.is_enabled() and scaler._scale is not None


def scale_of(scaler: GradScaler) -> torch.Tensor:
    """For one that has scaled a loss."""
    assert scaler._scale is not None
    return scaler._scale


def has_unscaled(scaler: GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """A fused optimizer is handed the scale, and divides by it within its step."""
    if hasattr(optimizer, "grad_scale"):
        return True
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not OptState.READY


def has_collapsed(scaler: GradScaler) -> torch.Tensor | bool:
    """It halves its scale at each step that it skips. No finite gradient overflows at this one."""
    return scaler._scale is not None and scaler._scale < 2**-10


def observe(scaled: Callable[[GradScaler], None], undo: ExitStack) -> None:
    original: Callable[..., Any] = GradScaler.scale

    @functools.wraps(original)
    def scale(self: GradScaler, outputs: Any) -> Any:
        if not is_dynamo_compiling() and self._enabled:
            scaled(self)
        return original(self, outputs)

    compiler.hide(scale)
    replace(undo, GradScaler, "scale", scale)


def observe_steps(around: Callable[[Any], AbstractContextManager[None]], undo: ExitStack) -> None:
    """`around` gets the optimizer of each GradScaler.step(), even one that skips the update."""
    original: Callable[..., Any] = GradScaler.step

    @functools.wraps(original)
    def step(self: GradScaler, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling() or not self._enabled:
            return original(self, optimizer, *arguments, **options)
        with around(optimizer):
            return original(self, optimizer, *arguments, **options)

    compiler.hide(step, callees=False)
    replace(undo, GradScaler, "step", step)

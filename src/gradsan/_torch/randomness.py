"""PyTorch's generators, and dropout."""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import functional

from gradsan._torch import nodes
from gradsan._torch.patches import replace

_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)
_RATE_OF_ATTENTION = 4
"""The position of dropout_p among the arguments of scaled_dot_product_attention."""


def generator_checksum(device: torch.device, so_far: int = 0) -> int:
    """It changes whenever random numbers are drawn on the device."""
    return zlib.crc32(nodes.bytes_of(_state_of(device)), so_far)


def generator_states(values: Iterable[object] = ()) -> dict[torch.device, torch.Tensor]:
    """Of the CPU, of every CUDA device, and of any other device that one of these values is on.

    A GPU's state is kept on the host, so reading it waits for nothing.
    """
    devices = {
        torch.device("cpu"),
        *(value.device for value in values if isinstance(value, torch.Tensor)),
    }
    if torch.cuda.is_initialized():
        devices.update(torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    return {device: _state_of(device) for device in devices if _has_generator(device)}


@contextmanager
def preserved(values: Iterable[object]) -> Iterator[None]:
    """Puts back the generators that code working on these values may draw from."""
    states = generator_states(values)
    try:
        yield
    finally:
        for device, state in states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def _has_generator(device: torch.device) -> bool:
    return device.type == "cpu" or hasattr(getattr(torch, device.type, None), "get_rng_state")


def _state_of(device: torch.device) -> torch.Tensor:
    return (
        torch.get_rng_state()
        if device.type == "cpu"
        else torch.get_device_module(device).get_rng_state(device)
    )


def switch_dropout_off(undo: ExitStack) -> None:
    """Nothing else changes: modules stay in training mode, so batch norm still uses the batch."""
    for name in _DROPOUTS:
        replace(undo, functional, name, _keeping_all(getattr(functional, name)))
    attend: Callable[..., torch.Tensor] = functional.scaled_dot_product_attention
    initialise = torch.nn.RNNBase.__init__

    @functools.wraps(attend)
    def attend_to_all(*arguments: Any, **options: Any) -> torch.Tensor:
        if len(arguments) > _RATE_OF_ATTENTION:
            return attend(
                *arguments[:_RATE_OF_ATTENTION],
                0.0,
                *arguments[_RATE_OF_ATTENTION + 1 :],
                **options,
            )
        return attend(*arguments, **{**options, "dropout_p": 0.0})

    @functools.wraps(initialise)
    def initialise_without_dropout(self: torch.nn.RNNBase, *arguments: Any, **options: Any) -> None:
        initialise(self, *arguments, **options)
        self.dropout = 0.0

    replace(undo, functional, "scaled_dot_product_attention", attend_to_all)
    replace(undo, torch.nn.RNNBase, "__init__", initialise_without_dropout)


def _keeping_all(dropout: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(dropout)
    def keep_all(
        input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> torch.Tensor:
        return input

    return keep_all

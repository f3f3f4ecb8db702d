"""DistributedDataParallel, from outside."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradsan._torch import compiler
from gradsan._torch.patches import drop_own_frame, replace

END_OF_JOIN = "_sync_final_model"
"""With uneven inputs, ranks make different numbers of updates. This then makes them equal."""


def observe(wrapped: Callable[[torch.nn.Module, FrameType], None], undo: ExitStack) -> None:
    original = DistributedDataParallel.__init__

    @functools.wraps(original)
    def initialise(self: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        wrapped(self, sys._getframe(1))

    compiler.hide(initialise)
    replace(undo, DistributedDataParallel, "__init__", initialise)


def observe_collective(
    collective: str, sent: Callable[[torch.Tensor], None], undo: ExitStack
) -> None:
    """`sent` gets each tensor that the program gives to it. DDP's own sums bypass Python."""
    original: Callable[..., Any] = getattr(torch.distributed.ProcessGroup, collective)

    def observed(self: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
        for tensor in tensors if isinstance(tensors, list) else [tensors]:
            sent(tensor)
        try:
            return original(self, tensors, *arguments, **options)
        except BaseException as error:
            drop_own_frame(error)
            raise

    compiler.hide(observed)
    replace(undo, torch.distributed.ProcessGroup, collective, observed)


def sizes_of(wrapper: Any) -> frozenset[int]:
    """The sizes of its parameters, and of all in one flat tensor. A size of 1 is mostly a loss."""
    weights = torch.nn.Module.parameters(wrapper.module)
    sizes = [weight.numel() for weight in weights if weight.requires_grad]
    return frozenset([*sizes, sum(sizes)]) - {1}


def describe(wrapper: Any) -> tuple[dict[int, str], int, int]:
    """The names of the parameters that it averages, in its order; its rank; the number of ranks."""
    names = {}
    for name, weight in torch.nn.Module.named_parameters(wrapper.module):
        if weight.requires_grad and name not in wrapper.parameters_to_ignore:
            names[id(weight)] = name
    return names, wrapper.process_group.rank(), wrapper.process_group.size()


def group_of(wrapper: Any) -> list[int]:
    return list(torch.distributed.get_process_group_ranks(wrapper.process_group))


def is_in_wrapper() -> bool:
    return DistributedDataParallel._active_ddp_module is not None

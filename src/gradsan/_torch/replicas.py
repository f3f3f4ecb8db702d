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
from gradsan._torch.patches import replace

END_OF_JOIN = "_sync_final_model"
"""With uneven inputs, the ranks make different numbers of updates. This method then gives all the same weights."""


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
    """`sent` gets each tensor that the program itself gives to it. DDP's own sums do not go through Python."""
    original: Callable[..., Any] = getattr(torch.distributed.ProcessGroup, collective)

    def observed(self: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
        for tensor in tensors if isinstance(tensors, list) else [tensors]:
            sent(tensor)
        try:
            return original(self, tensors, *arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise

    compiler.hide(observed)
    replace(undo, torch.distributed.ProcessGroup, collective, observed)


def sizes_of(wrapper: Any) -> frozenset[int]:
    """Those of its parameters, and of all of them in one flat tensor. A size of 1 is more often a loss's."""
    sizes = [one.numel() for one in torch.nn.Module.parameters(wrapper.module) if one.requires_grad]
    return frozenset([*sizes, sum(sizes)]) - {1}


def describe(wrapper: Any) -> tuple[dict[int, str], int, int]:
    """The names of the parameters that it averages, by id and in its own order; its rank; the number of ranks."""
    named = torch.nn.Module.named_parameters(wrapper.module)
    names = {
        id(one): name
        for name, one in named
        if one.requires_grad and name not in wrapper.parameters_to_ignore
    }
    return names, wrapper.process_group.rank(), wrapper.process_group.size()


def group_of(wrapper: Any) -> list[int]:
    return list(torch.distributed.get_process_group_ranks(wrapper.process_group))


def is_in_wrapper() -> bool:
    return DistributedDataParallel._active_ddp_module is not None

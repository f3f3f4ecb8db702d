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


def observe(wrapped: Callable[[torch.nn.Module, FrameType], None], undo: ExitStack) -> None:
    original = DistributedDataParallel.__init__

    @functools.wraps(original)
    def initialise(self: DistributedDataParallel, *arguments: Any, **options: Any) -> None:
        original(self, *arguments, **options)
        wrapped(self, sys._getframe(1))

    compiler.hide(initialise)
    replace(undo, DistributedDataParallel, "__init__", initialise)


def describe(wrapper: Any) -> tuple[dict[int, str], int, int]:
    """The names of the parameters that it averages, by id and in its own order; its rank; the number of ranks."""
    named = torch.nn.Module.named_parameters(wrapper.module)
    names = {id(one): name for name, one in named if one.requires_grad and name not in wrapper.parameters_to_ignore}
    return names, wrapper.process_group.rank(), wrapper.process_group.size()


def is_in_wrapper() -> bool:
    return DistributedDataParallel._active_ddp_module is not None

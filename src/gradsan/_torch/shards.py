"""Weights that are spread over the ranks, read without any communication between them."""

import importlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

WRAPPER_ATTRIBUTES = (
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
)
"""The names under which DDP, torch.compile, FSDP, a checkpoint wrapper and Fabric keep the module that they wrap."""
_OLD_UTILITIES = "torch.distributed._tensor._utils"
"""Before torch 2.5."""


def is_distributed(tensor: torch.Tensor) -> bool:
    return any(
        kind.__name__ == "DTensor" for kind in type(tensor).__mro__
    )  # importing it takes seconds


def own_share(tensor: Any) -> torch.Tensor:
    """For a DTensor: a plain tensor of its whole shape. Added up over the ranks, these give its values."""
    local: torch.Tensor = tensor._local_tensor.detach()
    locate = sys.modules.get("torch.distributed.tensor._utils") or importlib.import_module(
        _OLD_UTILITIES
    )
    shape, offset = locate.compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    whole = local.new_zeros(tuple(tensor.shape))
    if local.numel():
        region = tuple(
            slice(start, start + length) for start, length in zip(offset, shape, strict=True)
        )
        whole[region] = local
    for dimension, placement in enumerate(tensor.placements):
        is_average = placement.is_partial() and placement.reduce_op == "avg"
        has_copies = placement.is_replicate() and tensor.device_mesh.get_local_rank(dimension) > 0
        if is_average:
            whole /= tensor.device_mesh.size(dimension)
        elif has_copies:
            whole.zero_()
    return whole


class FlatPart(NamedTuple):
    """What this rank has of one weight that FullyShardedDataParallel has flattened."""

    owner: torch.nn.Module
    attribute: str
    shape: tuple[int, ...]
    holder: torch.Tensor
    """The parameter that the optimizer is given."""
    within_holder: slice
    within_weight: slice
    copies: int
    """How many ranks hold these same values."""

    def own_share(self, values: torch.Tensor) -> torch.Tensor:
        """`values` is the holder or its gradient."""
        whole = values.new_zeros(self.shape)
        whole.view(-1)[self.within_weight] = (
            values.detach().reshape(-1)[self.within_holder] / self.copies
        )
        return whole


def flat_parts(module: torch.nn.Module) -> Iterator[FlatPart]:
    """Nothing, unless the module is a FullyShardedDataParallel."""
    handle: Any = vars(module).get("_handle") if "torch.distributed.fsdp" in sys.modules else None
    flat = getattr(handle, "flat_param", None)
    if flat is None:
        return
    shards = handle.world_size if handle.uses_sharded_strategy else 1
    copies = torch.distributed.get_world_size() // shards
    for i, (info, shard) in enumerate(zip(flat._param_infos, flat._shard_param_infos, strict=True)):
        length = shard.numel_in_shard or 0
        start = 0 if handle._use_orig_params else shard.offset_in_shard or 0
        first = shard.intra_param_start_idx or 0
        holder = flat._params[i] if handle._use_orig_params else flat
        within_holder, within_weight = slice(start, start + length), slice(first, first + length)
        shape = tuple(flat._shapes[i])
        yield FlatPart(
            info.module, info.param_name, shape, holder, within_holder, within_weight, copies
        )

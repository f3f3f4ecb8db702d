"""Being told what a checkpointed region saves, the first time and when it is computed again."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils import checkpoint

from gradsan._torch import compiler, old_saves
from gradsan._torch.functions import FunctionWatch, Observer
from gradsan._torch.patches import replace

OnSave = Callable[[torch.Tensor], None]
_MISMATCHES = (
    "have different metadata",
    "different number of tensors was saved",
    "trying to save more tensors",
)


def is_mismatch(error: BaseException) -> bool:
    return isinstance(error, checkpoint.CheckpointError) and any(
        words in str(error) for words in _MISMATCHES
    )


def observe_saves(
    forward: Callable[[Any], OnSave | None],
    recomputation: Callable[[Any], OnSave | None],
    undo: ExitStack,
) -> None:
    """For regions that are not reentrant. Both get an object that lives as long as the region, and may not raise."""

    def observed(hooks: Any, begins: Callable[[Any], OnSave | None]) -> None:
        original = hooks.__init__

        def initialise(self: Any, region: Any, *arguments: Any, **options: Any) -> None:
            original(self, region, *arguments, **options)
            if on_save := begins(region() if callable(region) else region):
                pack = self.pack_hook

                @functools.wraps(pack)  # torch 2.16 knows its own hooks by an attribute
                def pack_observed(tensor: torch.Tensor) -> Any:
                    on_save(tensor)
                    return pack(tensor)

                compiler.hide(pack_observed)
                self.pack_hook = pack_observed

        compiler.hide(initialise)
        replace(undo, hooks, "__init__", initialise)

    observed(checkpoint._checkpoint_hook, forward)
    observed(checkpoint._recomputation_hook, recomputation)


def observe_recomputation(region: Any, observer: Observer) -> None:
    """Traces the region's next run. A backward pass is not traced otherwise, and its nodes get no lines."""
    original = region.recompute_fn

    def recompute(*arguments: Any) -> Any:
        region.recompute_fn, watch = original, FunctionWatch(observer)
        watch.is_on = True
        watch.resume()
        try:
            return original(*arguments)
        finally:
            watch.suspend()

    region.recompute_fn = recompute


def observe_reentrant(ran: Callable[[Any, Any], None], undo: ExitStack) -> None:
    """`ran` gets the region's node and its outputs, after the forward pass."""
    original: Callable[..., Any] = checkpoint.CheckpointFunction.forward

    @functools.wraps(original)
    def forward(node: Any, *arguments: Any, **options: Any) -> Any:
        try:
            outputs = original(node, *arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        ran(node, outputs)
        return outputs

    compiler.hide(forward, callees=False)
    compiler.hide(ran)
    replace(undo, checkpoint.CheckpointFunction, "forward", staticmethod(forward))


def is_reentrant(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is checkpoint.CheckpointFunction


def inputs_behind(unpack_hook: Any) -> list[Any]:
    """What a region that is not reentrant keeps to compute its saves again; nothing for any other hook."""
    is_stopped = isinstance(unpack_hook, old_saves.Hook)
    if getattr(unpack_hook, "module" if is_stopped else "__module__", None) != checkpoint.__name__:
        return []
    enclosed = (
        unpack_hook.variables if is_stopped else inspect.getclosurevars(unpack_hook).nonlocals
    )
    if (region := enclosed.get("frame")) is None:  # in debug mode there is a wrapper
        return inputs_behind(enclosed.get("unpack_hook"))
    if saver := getattr(getattr(region, "input_saver", None), "grad_fn", None):
        raws = saver._raw_saved_tensors
        handles = old_saves.handles(saver, "tensors", raws) if is_stopped else raws
        return [handle.data for handle in handles]
    return [
        handle.data
        for handle in getattr(region, "saved_args", ())
        if type(handle).__name__ == "SavedTensor"
    ]

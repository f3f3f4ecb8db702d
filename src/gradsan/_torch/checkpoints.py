"""Being told what a checkpointed region saves, the first time and when it is computed again."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils import checkpoint

from gradsan._torch import compiler, old_saves
from gradsan._torch.functions import FunctionWatch, Observer
from gradsan._torch.patches import drop_own_frame, replace

OnSave = Callable[[torch.Tensor], None]
_MISMATCHES = (
    "have different metadata",
    "different number of tensors was saved",
    "trying to save more tensors",
)


def is_mismatch(error: BaseException) -> bool:
    if not isinstance(error, checkpoint.CheckpointError):
        return False
    return any(words in str(error) for words in _MISMATCHES)


def observe_saves(
    forward: Callable[[Any], OnSave | None],
    recomputation: Callable[[Any], OnSave | None],
    undo: ExitStack,
) -> None:
    """For regions that are not reentrant.

    Both callbacks get an object that lives as long as the region. Neither may raise.
    """

    def observed(hooks: Any, begins: Callable[[Any], OnSave | None]) -> None:
        original = hooks.__init__

        def initialise(self: Any, region: Any, *arguments: Any, **options: Any) -> None:
            original(self, region, *arguments, **options)
            # A recomputation is given its region by a weak reference.
            on_save = begins(region() if callable(region) else region)
            if on_save:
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
    """Traces the region's next run, since nodes made in a backward pass get no lines."""
    original = region.recompute_fn

    def recompute(*arguments: Any) -> Any:
        region.recompute_fn = original
        watch = FunctionWatch(observer)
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
            drop_own_frame(error)
            raise
        ran(node, outputs)
        return outputs

    compiler.hide(forward, callees=False)
    compiler.hide(ran)
    replace(undo, checkpoint.CheckpointFunction, "forward", staticmethod(forward))


def is_reentrant(node: Any) -> bool:
    return getattr(node, "_forward_cls", None) is checkpoint.CheckpointFunction


def inputs_behind(unpack_hook: Any) -> list[Any]:
    """What a region that is not reentrant keeps to recompute from. Nothing for any other hook."""
    variables = _variables_of_checkpoint_hook(unpack_hook)
    if variables is None:
        return []
    region = variables.get("frame")
    if region is None:  # in debug mode the hook is wrapped
        return inputs_behind(variables.get("unpack_hook"))
    saver = getattr(getattr(region, "input_saver", None), "grad_fn", None)
    if saver is None:  # newer versions keep them without a node
        arguments = getattr(region, "saved_args", ())
        return [saved.data for saved in arguments if type(saved).__name__ == "SavedTensor"]
    handles = saver._raw_saved_tensors
    if isinstance(unpack_hook, old_saves.Hook):
        handles = old_saves.handles(saver, "tensors", handles)
    return [handle.data for handle in handles]


def _variables_of_checkpoint_hook(hook: Any) -> Mapping[str, Any] | None:
    if isinstance(hook, old_saves.Hook):
        return hook.variables if hook.module == checkpoint.__name__ else None
    if getattr(hook, "__module__", None) != checkpoint.__name__:
        return None
    return inspect.getclosurevars(hook).nonlocals

"""Staying out of torch.compile's way."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch

from gradsan._torch.patches import replace

_BEGINS_COMPILED_CALL = ("_callback_from_stance", "_maybe_set_eval_frame", "set_eval_frame")
"""From the newest torch to the oldest."""


def hide(*functions: Callable[..., Any], callees: bool = True, required: bool = False) -> None:
    """Keeps Dynamo from tracing callbacks, without importing Dynamo. Uncompiled programs can do without."""
    with suppress(*(() if required else (AttributeError, TypeError))):
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "skip_code") and not hasattr(
            frames, "set_code_exec_strategy"
        ):  # before torch 2.7
            for function in functions:
                frames.skip_code(function.__code__)
            return
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(
            actions.SKIP, actions.SKIP if callees else actions.DEFAULT
        )
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, strategy)


def is_tracing() -> bool:
    """Whether the tensors at hand are stand-ins of torch.compile or torch.func."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return (
        fake_mode is not None
        or torch._C._are_functorch_transforms_active()
        or torch.compiler.is_compiling()
    )


def is_in_compiled_call() -> bool:
    """Also in the uncompiled code between two of its graphs."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "get_eval_frame_callback"):
        return frames.get_eval_frame_callback() is not None
    frames.set_eval_frame(callback := frames.set_eval_frame(None))
    return callback is not None


class _CompiledCalls:
    """Stands among the import finders, finding nothing, until Dynamo has been imported."""

    def __init__(self, callback: Callable[[], None], undo: ExitStack) -> None:
        self.callback, self.undo, self.is_patched = callback, undo, False

    def find_spec(self, *request: object) -> None:
        module = sys.modules.get("torch._dynamo.eval_frame")
        if self.is_patched or not hasattr(module, "TorchPatcher"):  # its last class, so it is whole
            return
        name = next((name for name in _BEGINS_COMPILED_CALL if hasattr(module, name)), "")
        if (original := getattr(module, name, None)) is None:
            return

        def choose_callback(compile_frame: Any) -> Any:
            stance = getattr(getattr(module, "_stance", None), "stance", None)  # from torch 2.6 on
            if compile_frame is not None and stance != "force_eager":
                self.callback()
            return original(compile_frame)

        hide(choose_callback)
        self.is_patched = True
        replace(self.undo, module, name, choose_callback)

    def leave(self) -> None:
        sys.meta_path = [
            finder for finder in sys.meta_path if finder is not self
        ]  # an import may be going through it


def before_compiled_calls(callback: Callable[[], None], undo: ExitStack) -> None:
    """Does not import Dynamo, which takes seconds."""
    calls = _CompiledCalls(callback, undo)
    calls.find_spec()
    if not calls.is_patched:
        sys.meta_path = [calls, *sys.meta_path]
        undo.callback(calls.leave)

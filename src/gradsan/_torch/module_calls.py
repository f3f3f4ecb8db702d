"""Which modules are running, read from their frames: hooks would change how PyTorch runs them."""

import traceback
import weakref
from collections.abc import Iterator
from types import FrameType, FunctionType

from torch.nn import Module
from torch.utils import checkpoint

_CALL = Module._call_impl.__code__


def methods_of(module: Module) -> frozenset[int]:
    """The ids of the code that runs when it, or one of its own methods, is called."""
    own = [kind for kind in type(module).__mro__ if kind is not Module]
    functions = [
        value for kind in own for value in vars(kind).values() if isinstance(value, FunctionType)
    ]
    return frozenset([id(_CALL), *(id(function.__code__) for function in functions)])


def outside(frame: FrameType, methods: frozenset[int]) -> FrameType:
    """The frame that called the outermost of these methods."""
    found = frame
    for above, _ in traceback.walk_stack(frame):
        if id(above.f_code) in methods and above.f_back:
            found = above.f_back
    return found


def innermost(frame: FrameType, before: FrameType) -> tuple[int | None, bool]:
    """The id of the module that is being called, and whether its call lies between the two frames.

    One that holds nothing counts as a function if `before` calls it, since a loss is often built anew for each call.
    """
    is_between = True
    stateless: Module | None = None
    for above, _ in traceback.walk_stack(frame):
        is_between &= above is not before
        if above.f_code is _CALL:
            module: Module = above.f_locals["self"]
            if is_between and stateless is None and not (module._parameters or module._modules):
                stateless = module
            else:
                return id(stateless if is_between and stateless is not None else module), is_between
    return None, False


def running(frame: FrameType | None) -> Iterator[weakref.ref[Module] | FrameType]:
    """Innermost first: each module that is being called, and each frame of a checkpoint."""
    while frame is not None:
        if frame.f_code is _CALL:
            yield weakref.ref(frame.f_locals["self"])
        elif frame.f_code.co_filename == checkpoint.__file__:
            yield frame
        frame = frame.f_back

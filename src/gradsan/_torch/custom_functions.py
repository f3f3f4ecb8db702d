"""Being told of each call of a torch.autograd.Function, which no function mode sees."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from gradsan._torch.patches import replace

Around = Callable[[str, tuple[Any, ...], FrameType], AbstractContextManager[Callable[[Any], None]]]
"""It gets the name, the arguments and the caller's frame. Its context gives a callback, which gets
the result."""


def observe(around: Around, undo: ExitStack) -> None:
    """Close `undo` before anything is compiled, since Dynamo knows the original by identity."""
    original = inspect.getattr_static(Function, "apply").__func__

    @functools.wraps(original)
    def apply(cls: Any, *arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():  # through a name that was bound earlier
            return cls.apply(*arguments, **options)
        with around(cls.__name__, arguments, sys._getframe(1)) as note_result:
            result = original(cls, *arguments, **options)
            note_result(result)
        return result

    replace(undo, Function, "apply", classmethod(apply))

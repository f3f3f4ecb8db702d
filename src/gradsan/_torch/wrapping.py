"""Being told of the calls of one of PyTorch's Python functions, without changing what they do."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch.compiler import is_dynamo_compiling

from gradsan._torch import compiler
from gradsan._torch.patches import drop_own_frame, hide_from_warnings, replace

Afterwards = Callable[[Any], None]
"""It gets the result, if the call succeeds."""
Before = Callable[[list[Any], dict[str, Any], FrameType], Afterwards | None]
"""It gets the arguments, which it may replace, and the caller's frame. Neither of the two may raise."""


def argument(arguments: list[Any], options: dict[str, Any], position: int, keyword: str) -> Any:
    """What a call was given, by position or by keyword. None if it was left out."""
    if position < len(arguments):
        return arguments[position]
    return options.get(keyword)


def observe(undo: ExitStack, owners: list[Any], name: str, before: Before) -> None:
    """`owners` are the modules or classes that have the function under this name."""
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def observed(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return original(*arguments, **options)
        given = list(arguments)
        afterwards = before(given, options, sys._getframe(1))
        try:
            result = original(*given, **options)
        except BaseException as error:
            drop_own_frame(error)
            raise
        if afterwards:
            afterwards(result)
        return result

    hide_from_warnings(observed)
    compiler.hide(observed, callees=False)
    for owner in owners:
        if getattr(owner, name, None) is original:
            replace(undo, owner, name, observed)

"""Replacing attributes so that they can be put back."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    original = inspect.getattr_static(owner, name)  # a static method has to be put back as one
    setattr(owner, name, value)

    def restore() -> None:
        # Someone may have wrapped the stand-in since; it then stays, and passes calls through.
        if inspect.getattr_static(owner, name, None) is value:
            setattr(owner, name, original)

    undo.callback(restore)


def drop_own_frame(error: BaseException) -> None:
    """For a wrapper that is about to raise an error again, and must not show in its traceback."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


def hide_from_warnings(wrapper: Callable[..., Any]) -> None:
    """Keeps a wrapper's frame from shifting the line that a warning's stacklevel points at.

    Python counts every frame but those of the import system, which it knows by two words in the
    name of their file. Call this before compiler.hide(), which marks the code that this replaces.
    """
    wrapper.__code__ = wrapper.__code__.replace(
        co_filename="<gradsan, skipped like importlib._bootstrap>"
    )

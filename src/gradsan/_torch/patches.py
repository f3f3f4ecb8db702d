"""Replacing attributes so that they can be put back."""

import inspect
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

"""Places in a program."""

import os
from collections.abc import Callable
from typing import NamedTuple


class Site(NamedTuple):
    """The span of one instruction. Columns count UTF-8 bytes, as code objects and `ast` do.

    A tuple, because stacks of them are hashed in every step.
    """

    file: str
    line: int
    end_line: int | None = None
    column: int | None = None
    end_column: int | None = None
    function: str = ""

    def __str__(self) -> str:
        return f"{short_path(self.file)}:{self.line}"


Stack = tuple[Site, ...]
"""The user's frames, innermost first."""


def innermost(stack: Stack) -> Site | None:
    return stack[0] if stack else None


def divergence(a: Stack, b: Stack) -> tuple[int, int] | None:
    """Where two stacks part: the index in each of the last frame that both are in."""
    i = len(a) - 1
    j = len(b) - 1
    while i >= 0 and j >= 0:
        if a[i] != b[j]:
            is_same_function = (a[i].file, a[i].function) == (b[j].file, b[j].function)
            return (i, j) if is_same_function else None
        i -= 1
        j -= 1
    return None


namers: list[Callable[[str], str | None]] = []
"""They know what to call files that exist only in memory, such as notebook cells."""


def short_path(file: str) -> str:
    for namer in namers:
        if name := namer(file):
            return name
    try:
        relative = os.path.relpath(file) if os.path.isabs(file) else file
    except (ValueError, OSError):  # another drive, or the working directory is gone
        return file
    return file if relative.startswith("..") else relative

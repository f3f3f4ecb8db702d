"""Replaces functions of `os` or `io`, also in the modules that have already taken them."""

import functools
import os
import pathlib
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

_ORIGINALS = ("posix", "nt", "_io", "gradsan.trials.inside.shadow")
"""These modules have to keep the real functions."""


class _Replacement(functools.partial[Any]):
    """Acts as a built-in function: it is no method in a class, and it is pickled by its name."""

    __name__: str

    def __get__(self, instance: object, owner: object = None) -> "_Replacement":
        return self

    def __reduce__(self) -> str:
        return self.__name__


def rebind(home: ModuleType, functions: Mapping[str, Callable[..., Any]]) -> None:
    """Replaces the functions in `home`, and wherever a module has already taken them.

    bz2 and tarfile take `open` when they are imported. In Python 3.10, pathlib takes all that it
    needs.
    """
    by_identity = {}
    for name, function in functions.items():
        original = getattr(home, name)
        replacement = _Replacement(function)
        functools.update_wrapper(replacement, original)
        replacement.__module__ = home.__name__
        by_identity[id(original)] = replacement
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in able:
                able.add(replacement)
    modules = [module for name, module in list(sys.modules.items()) if name not in _ORIGINALS]
    for owner in (*modules, getattr(pathlib, "_NormalAccessor", None)):
        for attribute, value in list(getattr(owner, "__dict__", {}).items()):
            if id(value) in by_identity:
                setattr(owner, attribute, by_identity[id(value)])

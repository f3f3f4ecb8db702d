"""Calls into the C library that raise OSError when they fail."""

import ctypes
import os

_LIBRARY = ctypes.CDLL(None, use_errno=True)
PARENT_DEATH_SIGNAL = 1
CHILD_SUBREAPER = 36
NO_NEW_PRIVILEGES = 38


def call(function: str, *arguments: int | bytes | None) -> int:
    wide = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    result: int = getattr(_LIBRARY, function)(*wide)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)

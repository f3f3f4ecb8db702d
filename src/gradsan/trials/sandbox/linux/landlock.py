"""Has the kernel itself refuse writes, behind the filter, which might misjudge a path."""

import os
import struct
from collections.abc import Iterable

from gradsan.trials.sandbox.linux import libc

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_OLDEST_VERSION = 3
"""The first that knows of truncation."""
_CHANGES = 0x7FF2
"""Writing and truncating files, and making, removing and moving entries of any type."""


def is_available() -> bool:
    try:
        return libc.call("syscall", _CREATE_RULESET, None, 0, 1) >= _OLDEST_VERSION
    except OSError:
        return False


def allow_changes_only_in(folders: Iterable[str]) -> None:
    """For this thread and all that it starts."""
    ruleset = libc.call("syscall", _CREATE_RULESET, struct.pack("Q", _CHANGES), 8, 0)
    for folder in folders:
        rule = struct.pack("=Qi", _CHANGES, os.open(folder, os.O_PATH))
        libc.call("syscall", _ADD_RULE, ruleset, 1, rule, 0)
    libc.prctl(libc.NO_NEW_PRIVILEGES, 1)
    libc.call("syscall", _RESTRICT_SELF, ruleset, 0)

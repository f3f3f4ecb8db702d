"""A trial without mounts may change files in its own folder, and new ones in shared memory."""

import errno
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gradsan.trials.sandbox.linux.request import WORKING_DIRECTORY, Request
from gradsan.trials.sandbox.linux.seccomp import ALLOWED, Rule

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LINK_ITSELF = 0x100
_SHARED_MEMORY = os.path.realpath("/dev/shm")
_NO_FILE = re.compile(r"/proc/\d+/|/memfd:")
"""A process's own settings, its pipes and its memory."""


@dataclass(frozen=True)
class _Operand:
    """A file that a call changes, by the positions of its arguments."""

    path: int | None
    folder: int | None = None
    follows: bool = False
    makes: bool = False
    flags: int | None = None


_OF_PATH = (_Operand(0, follows=True),)
_OF_ENTRY = (_Operand(0),)
_OF_DESCRIPTOR = (_Operand(None, 0),)
_OPERANDS = {
    **dict.fromkeys(
        ("chmod", "chown", "truncate", "utime", "utimes", "setxattr", "removexattr"), _OF_PATH
    ),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr", "unlink", "rmdir"), _OF_ENTRY),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), _OF_DESCRIPTOR),
    **dict.fromkeys(("fchmodat", "futimesat"), (_Operand(1, 0, follows=True),)),
    **dict.fromkeys(("mkdir", "mknod"), (_Operand(0, makes=True),)),
    **dict.fromkeys(("mkdirat", "mknodat"), (_Operand(1, 0, makes=True),)),
    **dict.fromkeys(("renameat", "renameat2"), (_Operand(1, 0), _Operand(3, 2, makes=True))),
    "rename": (_Operand(0), _Operand(1, makes=True)),
    "creat": (_Operand(0, follows=True, makes=True),),
    "fchownat": (_Operand(1, 0, follows=True, flags=4),),
    "utimensat": (_Operand(1, 0, follows=True, flags=3),),
    "unlinkat": (_Operand(1, 0),),
    "symlink": (_Operand(1, makes=True),),
    "symlinkat": (_Operand(2, 1, makes=True),),
    # The file that is linked to counts too, since it could be written to under its new name.
    "link": (_Operand(0), _Operand(1, makes=True)),
    "linkat": (_Operand(1, 0, follows=True), _Operand(3, 2, makes=True)),
}
_MAKING_FOLDERS = ("mkdir", "mkdirat")
_NEVER_REPLACING = (*_MAKING_FOLDERS, "mknod", "mknodat", "symlink", "symlinkat")


class FileRules:
    def __init__(self, own_folder: str) -> None:
        self._own_folder = own_folder
        self._made_in_memory: set[str] = set()
        self.refused: dict[str, None] = {}

    def rules(self) -> dict[str, Rule]:
        rules = {name: Rule(partial(self._judge_change, name)) for name in _OPERANDS}
        rules["open"] = Rule(partial(self._judge_open, _Operand(0), 1), only_if=(1, _WRITE_FLAGS))
        rules["openat"] = Rule(
            partial(self._judge_open, _Operand(1, 0), 2), only_if=(2, _WRITE_FLAGS)
        )
        # Refused as on an older kernel, so that callers use openat.
        rules["openat2"] = Rule(lambda _: errno.ENOSYS)
        # What these make would outlive the trial. Libraries do without them.
        for name in ("shmget", "semget", "msgget"):
            rules[name] = Rule(lambda _: errno.ENOSYS)
        rules["bind"] = Rule(self._judge_bind)
        return rules

    def clean_up(self) -> None:
        for path in list(self._made_in_memory):
            with suppress(OSError):
                os.unlink(path)

    def _judge_change(self, call: str, request: Request) -> int:
        for operand in _OPERANDS[call]:
            follows = operand.follows
            if operand.flags is not None and request.arguments[operand.flags] & _LINK_ITSELF:
                follows = False
            path = _path_of(operand, request, follows=follows)
            if operand.makes and call not in _MAKING_FOLDERS:
                self._claim_if_new_in_memory(path)
            if not self._may_change(path, makes=operand.makes):
                if call in _NEVER_REPLACING and os.path.lexists(path):
                    return errno.EEXIST  # which `mkdir -p` takes for success
                return self._refuse(path, makes=operand.makes)
        return ALLOWED

    def _judge_open(self, operand: _Operand, flags_at: int, request: Request) -> int:
        flags = request.arguments[flags_at]
        path = _path_of(operand, request, follows=True)
        makes = bool(flags & os.O_CREAT)
        if makes:
            self._claim_if_new_in_memory(path)
        is_nameless = flags & os.O_TMPFILE == os.O_TMPFILE
        if is_nameless or self._may_change(path, makes=makes) or Path(path).is_char_device():
            return ALLOWED
        if makes and flags & os.O_EXCL and os.path.lexists(path):
            return errno.EEXIST
        return self._refuse(path, makes=makes)

    def _judge_bind(self, request: Request) -> int:
        family, address = request.socket_address(*request.arguments[1:3])
        name = os.fsdecode(address.partition(b"\0")[0])
        if family != socket.AF_UNIX or not name:
            return ALLOWED
        path = request.real_path(name, follows=False)
        self._claim_if_new_in_memory(path)
        return ALLOWED if self._may_change(path, makes=True) else self._refuse(path, makes=True)

    def _claim_if_new_in_memory(self, path: str) -> None:
        """C libraries need real files in shared memory.

        A folder is never made there, since another program might come to use it.
        """
        if os.path.dirname(path) == _SHARED_MEMORY and not os.path.lexists(path):
            self._made_in_memory.add(path)

    def _may_change(self, path: str, *, makes: bool) -> bool:
        is_nameless = path.endswith(" (deleted)") and not os.path.lexists(path)
        if is_nameless and not makes:
            return True
        return (
            Path(path).is_relative_to(self._own_folder)
            or path in self._made_in_memory
            or bool(_NO_FILE.match(path))
        )

    def _refuse(self, path: str, *, makes: bool) -> int:
        if not os.path.lexists(os.path.dirname(path) if makes else path):
            return errno.ENOENT
        self.refused[path] = None
        return errno.EROFS  # on which libraries such as LMDB go on without their lock file


def _path_of(operand: _Operand, request: Request, *, follows: bool) -> str:
    path = "" if operand.path is None else request.text(operand.path)
    folder = WORKING_DIRECTORY if operand.folder is None else request.integer(operand.folder)
    return request.real_path(path, folder, follows=follows)

"""A system call that waits for its verdict, and what its arguments point to."""

import ctypes
import os
import socket
import sys
from dataclasses import dataclass

WORKING_DIRECTORY = -100
_LONGEST_PATH = 4096
_LONGEST_ADDRESS = 128
_OWN_ENTRIES = {
    "/proc/self": "",
    "/proc/thread-self": "",
    "/dev/fd": "/fd",
    "/dev/stdin": "/fd/0",
    "/dev/stdout": "/fd/1",
    "/dev/stderr": "/fd/2",
}
"""These paths mean another thing in each process."""


@dataclass(frozen=True)
class Request:
    thread: int
    arguments: list[int]

    def integer(self, argument: int) -> int:
        return ctypes.c_int(self.arguments[argument]).value

    def read(self, pointer: int, size: int) -> bytes:
        """Returns fewer bytes if the caller's memory ends sooner."""
        with open(f"/proc/{self.thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, pointer)

    def text(self, argument: int) -> str:
        pointer = self.arguments[argument]
        return os.fsdecode(self.read(pointer, _LONGEST_PATH).partition(b"\0")[0]) if pointer else ""

    def socket_address(self, pointer: int, size: int) -> tuple[int, bytes]:
        """Its family, and the rest."""
        if not pointer:
            return socket.AF_UNSPEC, b""
        data = self.read(pointer, min(size, _LONGEST_ADDRESS))
        return int.from_bytes(data[:2], sys.byteorder), data[2:]

    def real_path(self, path: str, folder: int = WORKING_DIRECTORY, *, follows: bool = True) -> str:
        """With an empty path, it is the file of the descriptor `folder`."""
        caller = f"/proc/{self.thread}"
        for alias, entry in _OWN_ENTRIES.items():
            if (path + "/").startswith(alias + "/") and (follows or path != alias):
                path = caller + entry + path.removeprefix(alias)
        start = f"{caller}/cwd" if folder == WORKING_DIRECTORY else f"{caller}/fd/{folder}"
        above, name = os.path.split(os.path.join(start, path))
        if follows or name in ("", ".", ".."):
            return os.path.realpath(os.path.join(above, name))
        return os.path.join(os.path.realpath(above), name)

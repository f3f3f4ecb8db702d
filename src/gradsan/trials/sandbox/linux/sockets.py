"""Who is behind a port or the name of a Unix socket, by the kernel's tables."""

import os
from contextlib import suppress
from pathlib import Path

from gradsan.trials.sandbox import processes

_LISTENING = "0A"


def is_own_port(port: int) -> bool:
    """Whether the trial takes in what is sent there, and no other program could."""
    receivers = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for row in _rows(table):
            _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
            is_receiving = state == _LISTENING or table.startswith("udp")
            if is_receiving and int(local.rpartition(":")[2], 16) == port:
                receivers.add(inode)
    return bool(receivers) and receivers <= _own_sockets()


def is_own_name(name: str) -> bool:
    rows = [row.split(maxsplit=7) for row in _rows("unix")]
    bound = {row[6] for row in rows if row[7:] == [name]}
    return bool(bound) and not bound.isdisjoint(_own_sockets())


def _rows(table: str) -> list[str]:
    try:
        return os.fsdecode(Path("/proc/net", table).read_bytes()).split("\n")[1:-1]
    except FileNotFoundError:  # a kernel without IPv6
        return []


def _own_sockets() -> set[str]:
    """The inodes of the sockets that the trial's processes have open."""
    inodes = set()
    for process in processes.descendants():
        for descriptor in _descriptors(process.pid):
            with suppress(OSError):
                target = os.readlink(descriptor)
                if target.startswith("socket:["):
                    inodes.add(target.removeprefix("socket:[").removesuffix("]"))
    return inodes


def _descriptors(process: int) -> list[Path]:
    try:
        return list(Path(f"/proc/{process}/fd").iterdir())
    except OSError:  # it has ended
        return []

"""Gives the supervisor, and so its trial, the right to mount and a network of its own."""

import fcntl
import os
import socket
import struct
from pathlib import Path

import psutil

from gradsan.trials.sandbox.linux import libc

NEW_ROOT, NEW_MOUNTS = 0x200, 0x20000
_NEW_IPC, _NEW_USER, _NEW_NETWORK = 0x8000000, 0x10000000, 0x40000000
_SET_FLAGS, _SET_ADDRESS = 0x8914, 0x8916
_UP = 1


def enter() -> bool:
    """Only while there is one thread. Gives whether the process had privileges of its own."""
    user, group = os.geteuid(), os.getegid()
    try:
        libc.call("unshare", _NEW_IPC)
    except PermissionError:
        libc.call("unshare", _NEW_USER | _NEW_IPC)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        return False
    return True


def own_addresses() -> list[str]:
    interfaces = psutil.net_if_addrs().values()
    entries = [entry for interface in interfaces for entry in interface]
    return [
        entry.address.partition("%")[0]
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]


def leave_network() -> None:
    """The new loopback device also gets this machine's addresses, by which the ranks of a job may find each other."""
    addresses = [one for one in own_addresses() if ":" not in one and not one.startswith("127.")]
    libc.call("unshare", _NEW_NETWORK)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for number, address in enumerate(dict.fromkeys(addresses)):
            request = struct.pack(
                "16sH2x4s16x", b"lo:%d" % number, socket.AF_INET, socket.inet_aton(address)
            )
            fcntl.ioctl(handle, _SET_ADDRESS, request)

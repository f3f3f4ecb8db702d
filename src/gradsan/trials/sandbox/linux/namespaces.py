"""Gives the supervisor, and so its trial, the right to mount and a network of its own."""

import fcntl
import os
import socket
import struct
from pathlib import Path

import psutil

from gradsan.trials.sandbox.linux import libc

NEW_ROOT = 0x200
NEW_MOUNTS = 0x20000
_NEW_IPC = 0x8000000
_NEW_USER = 0x10000000
_NEW_NETWORK = 0x40000000
_SET_FLAGS = 0x8914
_SET_ADDRESS = 0x8916
_UP = 1


def enter() -> bool:
    """Works only while there is one thread. Returns whether the process was privileged already."""
    user = os.geteuid()
    group = os.getegid()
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
    addresses = []
    for interface in psutil.net_if_addrs().values():
        for entry in interface:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                addresses.append(entry.address.partition("%")[0])
    return addresses


def leave_network() -> None:
    """The new loopback device gets this machine's addresses, by which ranks may find each other."""
    ipv4 = [address for address in own_addresses() if ":" not in address]
    addresses = [address for address in ipv4 if not address.startswith("127.")]
    libc.call("unshare", _NEW_NETWORK)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        for number, address in enumerate(dict.fromkeys(addresses)):
            request = struct.pack(
                "16sH2x4s16x", b"lo:%d" % number, socket.AF_INET, socket.inet_aton(address)
            )
            fcntl.ioctl(handle, _SET_ADDRESS, request)

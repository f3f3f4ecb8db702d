"""Which sockets a trial may reach: those of its own processes."""

import errno
import os
import socket
import struct
from collections.abc import Callable
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from gradsan.trials.sandbox.linux import namespaces, sockets
from gradsan.trials.sandbox.linux.request import Request
from gradsan.trials.sandbox.linux.seccomp import ALLOWED, Rule

_ANY_BIT = 2**64 - 1
_MESSAGE_NAME = struct.Struct("PI")
_MESSAGE_SIZE = 64
_MOST_MESSAGES = 1024
"""The kernel's UIO_MAXIOV: it sends no more in one call, whatever number it is given."""
_KERNEL_ONLY = (socket.AF_UNSPEC, socket.AF_NETLINK)


class NetworkRules:
    def __init__(self, own_folder: str, root: str, reveal: Callable[[str], None] | None) -> None:
        """`root` is where the trial's view of the files begins.

        With `reveal`, every socket may be reached.
        """
        self._own_folder = own_folder
        self._root = root
        self._reveal = reveal
        self.refused: dict[str, None] = {}

    def rules(self) -> dict[str, Rule]:
        return {
            "connect": Rule(lambda request: self._judge(request, *request.arguments[1:3])),
            "sendto": Rule(
                lambda request: self._judge(request, *request.arguments[4:6]), only_if=(4, _ANY_BIT)
            ),
            "sendmsg": Rule(lambda request: self._judge_messages(request, 1)),
            "sendmmsg": Rule(lambda request: self._judge_messages(request, request.integer(2))),
        }

    def _judge_messages(self, request: Request, messages: int) -> int:
        for number in range(min(messages, _MOST_MESSAGES)):
            header = request.read(request.arguments[1] + number * _MESSAGE_SIZE, _MESSAGE_NAME.size)
            error = self._judge(request, *_MESSAGE_NAME.unpack(header))
            if error:
                return error
        return ALLOWED

    def _judge(self, request: Request, pointer: int, size: int) -> int:
        family, address = request.socket_address(pointer, size)
        if family == socket.AF_UNIX and not address.startswith(b"\0"):
            return self._judge_path(request, os.fsdecode(address.partition(b"\0")[0]))
        if family in _KERNEL_ONLY or self._reveal:
            return ALLOWED
        if family == socket.AF_UNIX:
            name = os.fsdecode(address.replace(b"\0", b"@"))
            return self._verdict(name, is_own=sockets.is_own_name(name))
        if family in (socket.AF_INET, socket.AF_INET6):
            return self._judge_host(*_host_and_port(family, address))
        return errno.EAFNOSUPPORT

    def _judge_path(self, request: Request, name: str) -> int:
        path = request.real_path(name).removeprefix(self._root) or "/"
        if not Path(path).is_socket() or Path(path).is_relative_to(self._own_folder):
            return ALLOWED  # it is the trial's own, or the call fails by itself
        if sockets.is_own_name(name) or sockets.is_own_name(path):
            return ALLOWED
        if self._reveal:
            self._reveal(path)
            return ALLOWED
        return self._verdict(path, is_own=False)

    def _judge_host(self, host: IPv4Address | IPv6Address, port: int) -> int:
        is_local = (
            host.is_loopback or host.is_unspecified or str(host) in namespaces.own_addresses()
        )
        if is_local and not port:
            return ALLOWED  # the C library does this to sort the addresses of a name
        name = f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
        is_own = is_local and sockets.is_own_port(port)
        if is_own:  # a rank may have asked, by either protocol, before the first rank was listening
            self.refused.pop(f"[::1]:{port}", None)
            self.refused.pop(f"127.0.0.1:{port}", None)
        return self._verdict(name, is_own=is_own)

    def _verdict(self, name: str, *, is_own: bool) -> int:
        if is_own:
            self.refused.pop(name, None)
            return ALLOWED
        self.refused[name] = None
        return errno.ECONNREFUSED


def _host_and_port(family: int, address: bytes) -> tuple[IPv4Address | IPv6Address, int]:
    port, packed = struct.unpack_from("!H4s" if family == socket.AF_INET else "!H4x16s", address)
    host = ip_address(packed)
    if isinstance(host, IPv6Address) and host.ipv4_mapped:
        return host.ipv4_mapped, port
    return host, port

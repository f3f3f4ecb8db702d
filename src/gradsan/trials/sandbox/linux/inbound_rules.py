"""Keeps other programs from connecting to a trial that has no network of its own.

The trial's TCP sockets send with the highest time to live, and drop every packet that has a lower
one. Other programs send with the default, which is far lower.
"""

import os
import socket

from gradsan.trials.sandbox.linux.request import Request
from gradsan.trials.sandbox.linux.seccomp import ALLOWED, Rule, Substitute

_HIGHEST = 255
_LEAST_TIME_TO_LIVE = 21
_LEAST_HOPS = 73
_FLAGS = socket.SOCK_CLOEXEC | socket.SOCK_NONBLOCK


def rules() -> dict[str, Rule]:
    return {"socket": Rule(_make_socket)}


def _make_socket(request: Request) -> int | Substitute:
    family, kind, protocol = (request.integer(argument) for argument in range(3))
    if family not in (socket.AF_INET, socket.AF_INET6) or kind & ~_FLAGS != socket.SOCK_STREAM:
        return ALLOWED
    try:
        made = socket.socket(family, kind, protocol)
    except OSError as error:
        return error.errno or ALLOWED
    with made:
        made.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, _HIGHEST)
        made.setsockopt(socket.IPPROTO_IP, _LEAST_TIME_TO_LIVE, _HIGHEST)
        if family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_UNICAST_HOPS, _HIGHEST)
            made.setsockopt(socket.IPPROTO_IPV6, _LEAST_HOPS, _HIGHEST)
        return Substitute(made.detach(), os.O_CLOEXEC if kind & socket.SOCK_CLOEXEC else 0)

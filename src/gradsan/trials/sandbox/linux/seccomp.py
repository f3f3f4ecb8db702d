"""A filter that makes chosen system calls wait until the supervisor allows or refuses them.

A program could change a call's arguments after they were judged. So this guards against accidents,
not attacks.
"""

import ctypes
import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from gradsan.trials.sandbox.linux import libc, system_calls
from gradsan.trials.sandbox.linux.request import Request

_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06

_NUMBER_AT = 0
_PROCESSOR_AT = 4
_ARGUMENTS_AT = 16

_ALLOW = 0x7FFF0000
_ASK = 0x7FC00000
_MISSING = 0x50000 | errno.ENOSYS

_SET_FILTER = 1
_WITH_LISTENER = 8
_UNINTERRUPTED = 32

_ADD_DESCRIPTOR = 0x40182103
_AS_RESULT = 2
_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_CONTINUE = 1
_REQUEST = struct.Struct("=QI4xi12x6Q")
_RESPONSE = struct.Struct("=QqiI")
ALLOWED = 0


@dataclass(frozen=True)
class Substitute:
    """A descriptor that the caller gets in place of one of its own."""

    descriptor: int
    flags: int


@dataclass(frozen=True)
class Rule:
    judge: Callable[[Request], int | Substitute]
    """Gives ALLOWED, the error with which the call fails, or its result."""
    only_if: tuple[int, int] | None = None
    """An argument and a mask. A call in which none of these bits is set runs unasked."""


def _instruction(code: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_so, skip_if_not, value)


def _asking(rule: Rule) -> list[bytes]:
    if rule.only_if is None:
        return [_instruction(_RETURN, _ASK)]
    argument, mask = rule.only_if
    low_half = _ARGUMENTS_AT + 8 * argument
    return [
        _instruction(_LOAD, low_half),
        _instruction(_IF_ANY_BIT, mask & 0xFFFFFFFF, skip_if_so=2),
        _instruction(_LOAD, low_half + 4),
        _instruction(_IF_ANY_BIT, mask >> 32, skip_if_not=1),
        _instruction(_RETURN, _ASK),
        _instruction(_RETURN, _ALLOW),
    ]


def _program(rules: Mapping[str, Rule]) -> list[bytes]:
    program = [
        _instruction(_LOAD, _PROCESSOR_AT),
        _instruction(_IF_EQUAL, system_calls.audit_code(), skip_if_so=1),
        _instruction(_RETURN, _MISSING),
        _instruction(_LOAD, _NUMBER_AT),
        _instruction(_IF_AT_LEAST, system_calls.FIRST_UNKNOWN, skip_if_not=1),
        _instruction(_RETURN, _MISSING),
    ]
    for name, number in system_calls.numbers().items():
        if name in rules:
            body = _asking(rules[name])
            program += [_instruction(_IF_EQUAL, number, skip_if_not=len(body)), *body]
    return [*program, _instruction(_RETURN, _ALLOW)]


def install(rules: Mapping[str, Rule]) -> int:
    """For this thread and all that it starts. Gives the descriptor for `serve`."""
    program = _program(rules)
    code = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc.prctl(libc.NO_NEW_PRIVILEGES, 1)
    number = system_calls.numbers()["seccomp"]
    try:
        # A signal during the verdict would make the call fail, which the program does not expect.
        return libc.call("syscall", number, _SET_FILTER, _WITH_LISTENER | _UNINTERRUPTED, header)
    except OSError:  # before Linux 5.19
        return libc.call("syscall", number, _SET_FILTER, _WITH_LISTENER, header)


def serve(listener: int, rules: Mapping[str, Rule]) -> None:
    """Until the last process under the filter has ended."""
    names = {number: name for name, number in system_calls.numbers().items()}
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while waiting.poll()[0][1] & select.POLLIN:
        with suppress(FileNotFoundError):  # the caller was killed or interrupted meanwhile
            message = bytearray(_REQUEST.size)
            fcntl.ioctl(listener, _RECEIVE, message)
            ticket, thread, number, *arguments = _REQUEST.unpack(message)
            _answer(listener, ticket, _verdict(rules[names[number]], Request(thread, arguments)))
    os.close(listener)


def _answer(listener: int, ticket: int, verdict: int | Substitute) -> None:
    if isinstance(verdict, int):
        fcntl.ioctl(
            listener, _SEND, _RESPONSE.pack(ticket, 0, -verdict, 0 if verdict else _CONTINUE)
        )
        return
    try:
        message = struct.pack("=QIIII", ticket, _AS_RESULT, verdict.descriptor, 0, verdict.flags)
        fcntl.ioctl(listener, _ADD_DESCRIPTOR, message)
    except OSError:  # before Linux 5.14, or the caller has too many descriptors
        _answer(listener, ticket, ALLOWED)
    finally:
        os.close(verdict.descriptor)


def _verdict(rule: Rule, request: Request) -> int | Substitute:
    try:
        return rule.judge(request)
    except (OSError, OverflowError, struct.error):  # what cannot be read cannot be allowed
        return errno.EPERM

"""Keeps a trial from using io_uring, whose operations are no system calls and pass the filter."""

import errno
import os

from gradsan.trials.sandbox.linux.request import Request
from gradsan.trials.sandbox.linux.seccomp import ALLOWED, Rule

_QUEUE_OFFSET = 0x10000000


def rules() -> dict[str, Rule]:
    """The libuv in PyTorch's TCPStore aborts if a ring fails in use, but copes if mmap fails."""
    return {
        "mmap": Rule(_judge_mapping, only_if=(5, _QUEUE_OFFSET)),
        "io_uring_enter": Rule(lambda _: errno.ENOSYS),
    }


def _judge_mapping(request: Request) -> int:
    file = f"/proc/{request.thread}/fd/{request.integer(4)}"
    is_ring = os.path.islink(file) and os.readlink(file) == "anon_inode:[io_uring]"
    return errno.ENODEV if is_ring else ALLOWED

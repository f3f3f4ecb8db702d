"""Which processes a trial may send a signal to: its own."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from gradsan.trials.sandbox import processes
from gradsan.trials.sandbox.linux.request import Request
from gradsan.trials.sandbox.linux.seccomp import ALLOWED, Rule

_HAS_SIGNAL = (1, 0xFFFFFFFF)
"""Signal 0 only asks whether a process exists."""


def rules() -> dict[str, Rule]:
    return {
        "kill": Rule(_judge_kill, _HAS_SIGNAL),
        "pidfd_send_signal": Rule(_judge_descriptor, _HAS_SIGNAL),
    }


def _judge_kill(request: Request) -> int:
    target = request.integer(0)
    if target > 0:
        return _judge_process(target)
    if target == 0:  # the caller's own group
        return ALLOWED
    for process in processes.descendants():
        with suppress(ProcessLookupError):
            if os.getpgid(process.pid) == -target:
                return ALLOWED
    return errno.ESRCH


def _judge_descriptor(request: Request) -> int:
    description = Path(f"/proc/{request.thread}/fdinfo/{request.integer(0)}").read_text()
    named = re.search(r"^Pid:\s*(-?\d+)", description, re.MULTILINE)
    return _judge_process(int(named[1])) if named else errno.EPERM


def _judge_process(target: int) -> int:
    if any(process.pid == target for process in processes.descendants()):
        return ALLOWED
    return errno.EPERM if psutil.pid_exists(target) else errno.ESRCH

"""The processes of a trial, which are the descendants of its supervisor."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_MOST_SECONDS = 30
"""A process that waits for a driver may take long to die."""
MARK = "GRADSAN_TRIAL"
"""In the environment of each, with the trial's folder."""


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def wait_for(child: "subprocess.Popen[bytes]") -> int:
    """Meanwhile it reaps the orphans that the supervisor adopts."""
    if sys.platform == "win32":
        return child.wait()
    while True:
        process, status = os.wait()
        if process == child.pid:
            return os.waitstatus_to_exitcode(status)


def kill_marked(folder: str) -> None:
    """For a trial that has lost its supervisor."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(MARK) == folder:
                process.kill()


def kill_all(child: "subprocess.Popen[bytes] | None") -> None:
    """Uses SIGKILL, since a handler for SIGTERM often saves a checkpoint."""
    deadline = time.monotonic() + _MOST_SECONDS
    while time.monotonic() < deadline:  # one process may fork as another is killed
        family = descendants()
        if not family:
            break
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=0.05)
    if child and sys.platform == "darwin":  # there, orphans are known only by their group
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)

"""Passing signals on to the program, each exactly once."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
FORWARDED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


if sys.platform != "win32":

    class _Witness:
        """A third process of the group, with the signals blocked.

        Ctrl-C, killpg and job schedulers signal every process, but `kill` only the supervisor. So a
        signal that the witness also got has reached the program already. The witness also ends the
        program if the supervisor is killed.
        """

        def __init__(self, child: int) -> None:
            questions, self._ask = os.pipe()
            self._answers, answer = os.pipe()
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
            self._pid = os.fork()
            if self._pid == 0:
                try:
                    for descriptor in (0, 1, 2, self._ask, self._answers):
                        with suppress(OSError):
                            os.close(descriptor)
                    self._serve(questions, answer, child)
                finally:
                    os._exit(0)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(questions)
            os.close(answer)

        @staticmethod
        def _serve(questions: int, answer: int, child: int) -> None:
            while question := os.read(questions, 1):
                time.sleep(0.05)  # a scheduler signals the processes one by one
                got_it = question[0] in signal.sigpending()
                if got_it:
                    signal.sigwait([question[0]])
                os.write(answer, bytes([got_it]))
            os.kill(child, signal.SIGKILL)

        def also_got(self, number: int) -> bool:
            try:
                os.write(self._ask, bytes([number]))
                return os.read(self._answers, 1) == b"\1"
            except OSError:
                return False

        def dismiss(self) -> None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            os.close(self._ask)
            os.close(self._answers)


@contextmanager
def forwarded_to(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    witness: Any = None
    if sys.platform != "win32":
        witness = _Witness(child.pid)

    def forward(number: int, frame: object) -> None:
        # On Windows the console sends Ctrl-C to every process.
        has_reached_child = witness.also_got(number) if witness else number == signal.SIGINT
        if not has_reached_child:
            child.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in FORWARDED}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if witness:
            witness.dismiss()


def exit_like(status: int) -> int:
    """Dies of the signal that the program died of, so that the shell sees the same."""
    if sys.platform != "win32" and status < 0:
        import resource

        with suppress(OSError, ValueError):
            sys.stderr.flush()
            # A core dump of this process could replace the program's.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        return 128 - status
    return status

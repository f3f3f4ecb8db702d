"""The launcher's side of a trial: it starts a supervisor, which starts the program."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import PIPE

from gradsan.model.codec import decode, encode
from gradsan.model.errors import UsageError
from gradsan.trials.sandbox import processes
from gradsan.trials.sandbox.containment import Containment, Folder, Outcome, Program

POLL_SECONDS = 0.02
# It takes the launcher's module path, so that a user's file such as random.py hides no module.
_SUPERVISOR = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from gradsan.trials.sandbox.supervisor import main; main()"
)


class Sandbox:
    def __init__(
        self, folder: Folder, containment: Containment, supervisor: "subprocess.Popen[bytes]"
    ) -> None:
        self.folder = folder
        self._containment = containment
        self._supervisor = supervisor

    def start(self, program: Program) -> None:
        self._send(json.dumps([encode(self._containment), encode(program)]))

    @property
    def has_ended(self) -> bool:
        return os.path.exists(self.folder.outcome) or self._supervisor.poll() is not None

    def stop(self) -> Outcome:
        """Ends every process of the trial. Its folder stays until the sandbox is closed."""
        self._send("stop")
        while not self.has_ended:
            time.sleep(POLL_SECONDS)
        if not os.path.exists(self.folder.outcome):
            complaint = self._supervisor.communicate()[1].decode(errors="replace").strip()
            reason = complaint.rpartition("\n")[2] or f"status {self._supervisor.returncode}"
            return Outcome(error=f"the supervisor of the trial ended early ({reason})")
        return decode(Outcome, json.loads(Path(self.folder.outcome).read_bytes()))

    def _send(self, line: str) -> None:
        assert self._supervisor.stdin is not None
        with suppress(OSError):  # it has ended, which stop() reports
            self._supervisor.stdin.write(line.encode() + b"\n")
            self._supervisor.stdin.flush()


@contextmanager
def opened(containment: Containment) -> Iterator[Sandbox]:
    """The supervisor cleans up when its pipe closes, as it also does if this process is killed."""
    with ExitStack() as cleanup:
        try:
            folder = Folder(os.path.realpath(tempfile.mkdtemp(prefix="gradsan-")))
            cleanup.callback(folder.remove)
            for path in (folder.layer, folder.shared, folder.temporary):
                os.mkdir(path)
            command = [sys.executable, "-c", _SUPERVISOR, folder.path, *sys.path]
            supervisor = subprocess.Popen(command, stdin=PIPE, stderr=PIPE, start_new_session=True)
        except OSError as error:
            raise UsageError(
                f"cannot set up a trial ({error.strerror}): set TMPDIR to a folder with room"
            ) from None
        cleanup.callback(_dismiss, supervisor, folder)
        yield Sandbox(folder, containment, supervisor)


def _dismiss(supervisor: "subprocess.Popen[bytes]", folder: Folder) -> None:
    if supervisor.returncode is None:
        supervisor.communicate()
    if supervisor.returncode:  # it was killed, and has cleaned up nothing
        processes.kill_marked(folder.path)

"""The process outside a trial: it starts the program, and afterwards removes every trace of it.

The launcher writes two lines to it: what to run, and then "stop". The end of that input means
"clean up".
"""

import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from gradsan.model.codec import decode, encode
from gradsan.trials.sandbox import environment, processes
from gradsan.trials.sandbox.containment import Containment, Folder, Outcome, Program

if sys.platform == "linux":
    from gradsan.trials.sandbox.linux.confinement import Confinement
else:
    from gradsan.trials.sandbox.unconfined import Confinement


def main() -> None:
    folder = Folder(sys.argv[1])
    for name in ("SIGTERM", "SIGHUP", "SIGINT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        with ExitStack() as cleanup:
            cleanup.callback(folder.remove)
            _Supervisor(folder, cleanup).run()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # its threads may still be waiting


class _Supervisor:
    def __init__(self, folder: Folder, cleanup: ExitStack) -> None:
        containment, program = json.loads(sys.stdin.readline())
        self._folder = folder
        self._cleanup = cleanup
        self._containment = decode(Containment, containment)
        self._program = decode(Program, program)
        self._confinement = Confinement(self._containment, folder)
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()
        self._start_lock = threading.Lock()
        """Taken for good when the trial ends, so that the program cannot start after that."""
        self._child: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        self._program.environment |= environment.for_trial(
            self._containment, self._folder, self._cleanup
        )
        self._cleanup.callback(self._confinement.clean_up)
        try:
            self._confinement.enter_namespaces()
            listening = self._in_thread(self._listen_to_launcher)
            self._in_thread(
                partial(self._confinement.serve, partial(self._in_thread, self._run_program))
            )
            outcome = self._outcomes.get()
        finally:
            self._start_lock.acquire()
            processes.kill_all(self._child)
        outcome.refused_addresses = self._confinement.refused_addresses
        outcome.refused_paths = self._confinement.refused_paths
        staged = Path(self._folder.outcome + ".new")
        staged.write_text(json.dumps(encode(outcome)))
        staged.replace(self._folder.outcome)
        listening.join()

    def _in_thread(self, work: Callable[[], object]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                self._outcomes.put(
                    Outcome(error=f"cannot contain the trial ({type(error).__name__}: {error})")
                )

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _listen_to_launcher(self) -> None:
        sys.stdin.readline()
        self._outcomes.put(Outcome())
        sys.stdin.read()

    def _run_program(self) -> None:
        program = self._program
        with (
            open(program.input_file, "rb", buffering=0) as given,
            open(self._folder.output, "ab") as output,
        ):
            given.seek(program.input_offset)
            with open(os.devnull, "wb") as hidden, self._start_lock:
                self._confinement.confine_this_thread()
                try:
                    self._child = subprocess.Popen(
                        program.command,
                        env=program.environment,
                        stdin=given,
                        stdout=output if program.keeps_stdout else hidden,
                        cwd=program.folder,
                        stderr=output,
                        start_new_session=True,
                        preexec_fn=self._confinement.before_exec,
                    )
                except OSError as error:
                    self._outcomes.put(
                        Outcome(error=f"cannot run {program.command[0]}: {error.strerror}")
                    )
                    return
        self._outcomes.put(Outcome(processes.wait_for(self._child)))

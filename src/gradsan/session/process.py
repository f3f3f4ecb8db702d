"""Watching a process that `gradsan run` started, or that one of those did."""

import atexit
import functools
import importlib
import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import util
from types import TracebackType
from typing import Any

import torch

from gradsan import compat
from gradsan._torch import functions
from gradsan.imports import after_import
from gradsan.model.codec import encode
from gradsan.model.finding import Crash, Finding
from gradsan.model.site import innermost
from gradsan.observe.errors import crashes
from gradsan.report.text import finding_text
from gradsan.session import current, out_of_memory
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session

_LONGEST_MESSAGE = 500


class Spool(FindingLog):
    """Appends each event to this process's file at once, since workers end without any handler."""

    def __init__(self, folder: str, ignored: list[str]) -> None:
        super().__init__(ignored)
        self.folder = folder
        self.pid = os.getpid()

    def write_patches(self, finding: Finding) -> None:
        """The launcher writes them, so that the program never loads libcst."""

    def publish(self, event: str, **fields: object) -> None:
        finding = fields.get("finding")
        if isinstance(finding, Finding):
            finding.ranks = _ranks()
            fields["finding"] = encode(finding)
        is_fork = os.getpid() != self.pid
        if is_fork and event == "progress" and not fields["calls"]:
            return
        path = os.path.join(self.folder, f"{os.getpid()}.jsonl")
        line = json.dumps({"event": event, **fields})
        try:
            with open(path, "a", encoding="ascii") as file:
                file.write(
                    f"\n{line}\n"
                )  # the first newline ends a line that a full disk cut short
        except OSError:
            if isinstance(finding, Finding) and not fields["provisional"]:
                with suppress(OSError, ValueError):
                    print(f"{finding_text(finding)}\n", file=sys.stderr, flush=True)


def _ranks() -> list[int]:
    """This process's rank, or nothing if it has none."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return [torch.distributed.get_rank()]
    rank = os.environ.get("RANK", "")
    return [int(rank)] if rank.isdigit() else []


def _first_line(error: BaseException) -> str:
    """With a mark if the message goes on."""
    parts = traceback.format_exception_only(error)
    # A SyntaxError begins with its source, which is indented.
    message = next(part for part in parts if not part.startswith(" ")).strip()
    line = message.partition("\n")[0][:_LONGEST_MESSAGE]
    return line if line == message else f"{line} [...]"


def _observe_exit(crashed: Callable[[BaseException], None]) -> None:
    """torch.multiprocessing and hydra catch a crash, and call sys.exit() while they handle it."""
    original = sys.exit

    @functools.wraps(original)
    def exit_(status: Any = None, /) -> Any:
        error = sys.exc_info()[1]
        if status and isinstance(error, Exception):
            crashed(error)
        original(status)

    sys.exit = exit_


def _added_detector(settings: dict[str, Any], spool: Spool) -> Any:
    """The detector that `gradsan fix`, `memory` or `grads` measures with, if there is one."""
    if "helper" in settings:
        module = importlib.import_module(settings["helper"])
        return module.helper_for(settings, spool, lambda: sum(_ranks()))
    if "view" not in settings:
        return None
    from gradsan.session.views.gradients import GradientView
    from gradsan.session.views.memory import MemoryView

    view = MemoryView if settings["view"] == "memory" else GradientView
    return view(settings["most_steps"])


class _Ending:
    """Sees how the process ends, and concludes its session."""

    def __init__(self, session: Session, spool: Spool) -> None:
        self._session = session
        self._spool = spool
        self._has_crashed = False
        self._excepthook = sys.excepthook

    def install(self) -> None:
        sys.excepthook = self._before_traceback
        _observe_exit(self._crashed)
        atexit.register(self.conclude)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        util.register_after_fork(self, _Ending._conclude_with_worker)

    def conclude(self) -> None:
        # A worker of multiprocessing ends while its exception is still on its way.
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if error is not None and not isinstance(error, SystemExit):
            self._crashed(error)
        self._session.conclude("cut short" if self._has_crashed else "finished")

    def _crashed(self, error: BaseException) -> None:
        if self._has_crashed:
            return
        site = innermost(crashes.stack_of(error))
        crash = Crash(_first_line(error), site, bool(self._session.explain_crash(error)))
        self._has_crashed = True
        self._spool.publish("crash", crash=encode(crash), time=time.time())

    def _forked(self) -> None:
        """What the parent has found so far is the parent's to report."""
        self._session.calls_before_fork = self._session.history.begun
        self._spool.raised = []
        self._spool.provisional.clear()

    def _conclude_with_worker(self) -> None:
        """A worker of multiprocessing runs its own finalizers, and not those of atexit."""
        util.Finalize(None, self.conclude, exitpriority=0)

    def _before_traceback(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """A note has to be added to the exception before that is printed."""
        try:
            out_of_memory.explain(error, self._session.recorder, self._spool)
        except Exception:
            self._session.fault("explaining an exception")
        self._excepthook(kind, error, trace)
        if not compat.SHOWS_NOTES:
            for note in getattr(error, "__notes__", ()):
                print(note, file=sys.stderr)


def start(settings: dict[str, Any]) -> Callable[[], None]:
    """Gives what concludes the watch, which is also called when the process ends."""
    spool = Spool(settings["spool"], settings["ignore"])
    added = _added_detector(settings, spool)
    session = Session(
        spool,
        **settings["flags"],
        modules=settings.get("view") == "memory",
        also=[added] if added else [],
    )
    if added:
        added.join(session)
    spool.publish(
        "started",
        torch=str(torch.__version__),
        python=sys.version.split()[0],
        least=session.least_steps,
    )
    current.push(session)
    after_import(functions.TEST_CASE_MODULE, functions.hide_from_test_case)
    ending = _Ending(session, spool)
    ending.install()
    return ending.conclude

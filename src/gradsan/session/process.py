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
    """Appends each event to this process's file at once, because workers end without running any handler."""

    def __init__(self, folder: str, ignored: list[str]) -> None:
        super().__init__(ignored)
        self.folder = folder
        self.pid = os.getpid()

    def write_patches(self, finding: Finding) -> None:
        """The launcher does, so that the program never loads libcst."""

    def publish(self, event: str, **fields: object) -> None:
        finding = fields.get("finding")
        if isinstance(finding, Finding):
            finding.ranks = _ranks()
            fields["finding"] = encode(finding)
        if os.getpid() != self.pid and event == "progress" and not fields["calls"]:
            return
        line = (
            "\n" + json.dumps({"event": event, **fields}) + "\n"
        )  # the first newline ends a line cut short
        try:
            with open(
                os.path.join(self.folder, f"{os.getpid()}.jsonl"), "a", encoding="ascii"
            ) as file:
                file.write(line)
        except OSError:
            if isinstance(finding, Finding) and not fields["provisional"]:
                with suppress(OSError, ValueError):
                    print(f"{finding_text(finding)}\n", file=sys.stderr, flush=True)


def _ranks() -> list[int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return [torch.distributed.get_rank()]
    return [int(os.environ["RANK"])] if os.environ.get("RANK", "").isdigit() else []


def _first_line(error: BaseException) -> str:
    """With a mark if the message goes on."""
    parts = traceback.format_exception_only(error)
    message = next(
        part for part in parts if not part.startswith(" ")
    ).strip()  # a SyntaxError begins with its source
    line = message.partition("\n")[0][:_LONGEST_MESSAGE]
    return line if line == message else f"{line} [...]"


def _observe_exit(crashed: Callable[[BaseException], None]) -> None:
    """torch.multiprocessing and hydra catch the program's exception, and exit with a status while they handle it."""
    original = sys.exit

    @functools.wraps(original)
    def exit_(status: Any = None, /) -> Any:
        if status and isinstance(error := sys.exc_info()[1], Exception):
            crashed(error)
        original(status)

    sys.exit = exit_


def _helpers(settings: dict[str, Any], spool: Spool) -> list[Any]:
    """The detectors that `gradsan fix`, `memory` and `grads` add. Each joins the session before it starts."""
    if "helper" in settings:
        return [
            importlib.import_module(settings["helper"]).helper_for(
                settings, spool, lambda: sum(_ranks())
            )
        ]
    if "view" in settings:
        from gradsan.session.views.gradients import GradientView
        from gradsan.session.views.memory import MemoryView

        return [
            (MemoryView if settings["view"] == "memory" else GradientView)(settings["most_steps"])
        ]
    return []


def start(settings: dict[str, Any]) -> Callable[[], None]:
    """Gives what concludes the watch, which is also called when the process ends."""
    spool = Spool(settings["spool"], settings["ignore"])
    helpers = _helpers(settings, spool)
    session = Session(
        spool, **settings["flags"], modules=settings.get("view") == "memory", also=helpers
    )
    for helper in helpers:
        helper.join(session)
    spool.publish(
        "started",
        torch=str(torch.__version__),
        python=sys.version.split()[0],
        least=session.least_steps,
    )
    current.push(session)

    reported: list[Crash] = []

    def crashed(error: BaseException) -> None:
        if not reported:
            site = innermost(crashes.stack_of(error))
            reported.append(Crash(_first_line(error), site, bool(session.explain_crash(error))))
            spool.publish("crash", crash=encode(reported[0]), time=time.time())

    def conclude() -> None:
        # A worker of multiprocessing ends while its exception is still on its way.
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if error is not None and not isinstance(error, SystemExit):
            crashed(error)
        session.conclude("cut short" if reported else "finished")

    def in_child() -> None:
        session.calls_before_fork, spool.raised = session.history.begun, []
        spool.provisional.clear()

    def finish_with_worker(_: object) -> None:
        util.Finalize(None, conclude, exitpriority=0)

    def before_traceback(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        """What is added to the exception has to be there before it is printed."""
        try:
            out_of_memory.explain(error, session.recorder, spool)
        except Exception:
            session.fault("explaining an exception")
        excepthook(kind, error, trace)
        for note in () if compat.SHOWS_NOTES else getattr(error, "__notes__", ()):
            print(note, file=sys.stderr)

    excepthook, sys.excepthook = sys.excepthook, before_traceback
    after_import(functions.TEST_CASE_MODULE, functions.hide_from_test_case)
    _observe_exit(crashed)
    atexit.register(conclude)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)
    util.register_after_fork(session, finish_with_worker)
    return conclude

"""Runs the real interpreter as a child, and reports on it as it goes."""

import json
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gradsan.launch import signals
from gradsan.launch.collector import Collector
from gradsan.launch.config import Config
from gradsan.launch.startup import SETTINGS
from gradsan.launch.suspicions import LastingSuspicions
from gradsan.model.errors import UsageError
from gradsan.model.finding import Finding, Report
from gradsan.report import terminal, text

POLL_SECONDS = 0.2
ERROR_DELAY_SECONDS = 3.0
"""An error's report belongs after its traceback, unless the program lingers, as in a debugger."""


@contextmanager
def spool_folder() -> Iterator[str]:
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="gradsan-", ignore_cleanup_errors=True)
            )
        except OSError as error:
            raise UsageError(
                f"cannot make a temporary folder ({error.strerror}): set TMPDIR to one with room"
            ) from None
        yield folder


def environment(folder: str, config: Config, **extra: object) -> dict[str, str]:
    boot = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
    flags = {"nan": config.nan, "trace": config.trace, "verify": config.verify}
    settings = {"spool": folder, "ignore": sorted(config.ignore), "flags": flags, **extra}
    path = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    is_eager = config.eager or config.verify  # a Function inside compiled code cannot be run again
    uncompiled = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"} if is_eager else {}
    return {**os.environ, **uncompiled, "PYTHONPATH": path, SETTINGS: json.dumps(settings)}


def run(
    command: list[str],
    config: Config,
    on_change: Callable[[Report], None],
    *,
    concise: bool = False,
    **extra: object,
) -> Report:
    """`extra` is for the watched processes."""

    def told(finding: Finding) -> list[text.Line]:
        return text.concise_lines(finding) if concise else [[], *text.finding_lines(finding)]

    with spool_folder() as folder:
        collector = Collector(folder, command)
        try:
            child = subprocess.Popen(
                command, env=environment(folder, config, **extra), close_fds=False
            )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
        first_seen: dict[str, float] = {}
        shown: set[str] = set()
        notices: set[str] = set()
        suspicions = LastingSuspicions()
        with signals.forwarded_to(child):
            # Popen.wait with a timeout wakes many times a second, which the program would feel on a busy machine.
            (waiter := threading.Thread(target=child.wait, daemon=True)).start()
            while waiter.is_alive():
                waiter.join(POLL_SECONDS)
                if collector.poll():
                    on_change(report := collector.report(None))
                    for notice in set(report.notices) - notices:
                        notices.add(notice)
                        terminal.show([text.notice_line(notice)])
                for finding in collector.certain() if waiter.is_alive() else ():
                    # Other ranks get a moment to find the same.
                    delay = ERROR_DELAY_SECONDS if finding.raises else 1.0 if finding.ranks else 0.0
                    waited = time.monotonic() - first_seen.setdefault(
                        finding.cause, time.monotonic()
                    )
                    if finding.cause not in shown and waited >= delay:
                        shown.add(finding.cause)
                        terminal.show(told(finding) + [[]] * (not concise))
                if news := suspicions.news(
                    collector.suspected(), collector.certain(), time.monotonic()
                ):
                    terminal.show(list(map(text.notice_line, news)))
            collector.poll()
        report = collector.report(child.returncode)
    lines = [line for f in report.findings if f.cause not in shown for line in told(f)]
    for finding in report.findings:
        if finding.cause in shown and finding.severity == "error" and not concise:
            lines += [[], text.finding_lines(finding)[0], [("  (in full above)", "dim")]]
    lines += [[]] * bool(lines and not concise) + [
        text.notice_line(notice) for notice in report.notices if notice not in notices
    ]
    if extra:
        from gradsan.report import tables  # only `memory` and `grads` show any

        lines += tables.of_report(report)
    lines += text.stop_lines(report)
    summary = [text.summary_line(report)] * bool(
        report.processes or not report.notices
    )  # or a notice has said why
    if lines := [
        *lines,
        *text.seen_lines(report),
        *map(text.notice_line, text.caveats(report)),
        *summary,
    ]:
        terminal.show(lines)
    return report

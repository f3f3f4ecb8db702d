"""Runs the real interpreter as a child, and reports on it as it goes."""

import json
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from gradsan.launch import signals
from gradsan.launch.collector import Collector
from gradsan.launch.config import Config
from gradsan.launch.reporter import Reporter
from gradsan.launch.startup import SETTINGS
from gradsan.model.errors import UsageError
from gradsan.model.finding import Report

POLL_SECONDS = 0.2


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
    reporter = Reporter(concise=concise)
    with spool_folder() as folder:
        collector = Collector(folder, command)
        variables = environment(folder, config, **extra)
        try:
            child = subprocess.Popen(command, env=variables, close_fds=False)
        except OSError as error:
            raise UsageError(f"cannot run {command[0]}: {error.strerror}") from None
        with signals.forwarded_to(child):
            # Popen.wait with a timeout wakes many times a second, which the program would feel.
            waiter = threading.Thread(target=child.wait, daemon=True)
            waiter.start()
            while waiter.is_alive():
                waiter.join(POLL_SECONDS)
                if collector.poll():
                    report = collector.report(None)
                    on_change(report)
                    reporter.show_notices(report)
                certain = collector.certain()
                if waiter.is_alive():
                    reporter.show_findings(certain)
                reporter.show_lasting(collector.suspected(), certain)
            collector.poll()
        report = collector.report(child.returncode)
    reporter.show_end(report, with_tables=bool(extra))
    return report

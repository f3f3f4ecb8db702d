"""Watches each test with its fixtures' set-up, and turns findings into failures."""

import ast
import sys
from collections.abc import Generator
from itertools import chain
from typing import Any

import pytest

from gradsan.kinds import registry
from gradsan.launch.config import Config
from gradsan.model.errors import UsageError
from gradsan.model.finding import Finding
from gradsan.model.words import count, listing
from gradsan.observe import stacks
from gradsan.report import text
from gradsan.session import current
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session
from gradsan.source import syntax

_EXPECTING = ("raises", "assertRaises", "assertRaisesRegex")


def _is_expected_now() -> bool:
    """Whether the running code is inside `pytest.raises`."""
    stack = stacks.stack_of(stacks.users_frames(sys._getframe()))  # noqa: SLF001
    for node in syntax.nodes_at(stack):
        candidates = [node]
        for ancestor in syntax.enclosing(node):
            if isinstance(ancestor, ast.With):
                candidates += [item.context_expr for item in ancestor.items]
        if any(syntax.calls(candidate, *_EXPECTING) for candidate in candidates):
            return True
    return False


class _TestLog(FindingLog):
    def __init__(self, ignored: frozenset[str], wanted: frozenset[str]) -> None:
        super().__init__(ignored - wanted)
        self.wanted = wanted
        self.expected: set[str] = set()

    def publish(self, event: str, **fields: object) -> None:
        finding = fields.get("finding")
        if isinstance(finding, Finding) and finding.raises and _is_expected_now():
            self.expected.add(finding.cause)

    def complaints(self) -> list[str]:
        complaints = []
        missing = set(self.wanted)
        for finding in self.findings():
            missing.discard(finding.kind)
            if finding.kind not in self.wanted and finding.cause not in self.expected:
                complaints.append(str(finding))
        for kind in sorted(missing):
            complaints.append(f"gradsan: expected a finding of kind {kind}, and there was none")
        return complaints


def _kinds(item: pytest.Item, argument: str) -> frozenset[str]:
    kinds: frozenset[str] = frozenset()
    for marker in item.iter_markers("gradsan"):
        if marker.args or marker.kwargs.keys() - {"expect", "ignore"}:
            raise UsageError("the marker takes only expect= and ignore=")
        kinds |= registry.checked(marker.kwargs.get(argument, ()))
    return kinds


class Watcher:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.running: tuple[Session, _TestLog] | None = None
        self.is_in_test = False

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        short_tests = 0
        unchecked_kinds = []
        for report in chain(*terminalreporter.stats.values()):
            for notice in getattr(report, "gradsan_notices", ()):
                line = text.printable(f"gradsan: in {report.nodeid}, {notice}")
                terminalreporter.write_line(line, yellow=True)
            if getattr(report, "gradsan_too_short", None):
                short_tests += 1
                unchecked_kinds += report.gradsan_too_short
        if short_tests:
            kinds = listing(unchecked_kinds, len(unchecked_kinds))
            terminalreporter.write_line(
                f"gradsan: {count(short_tests, 'test')} took too few steps to rule out {kinds}"
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            log = _TestLog(self.config.ignore | _kinds(item, "ignore"), _kinds(item, "expect"))
        except UsageError as error:
            raise pytest.fail.Exception(f"gradsan: {error}", pytrace=False) from None
        nan = self.config.nan or "nan-gradient" in log.wanted
        verify = self.config.verify or "wrong-backward" in log.wanted
        self.running = Session(log, nan=nan, trace=self.config.trace, verify=verify), log
        stacks.forget()
        current.push(self.running[0])

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, None]:
        self.is_in_test = True
        yield
        self.is_in_test = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, call: "pytest.CallInfo[None]"
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self.running is None or (call.when == "setup" and report.passed):
            return
        session, log = self.running
        if call.excinfo is not None and isinstance(call.excinfo.value, Exception):
            session.explain_crash(call.excinfo.value)
        if self.is_in_test:  # this is the report of a subtest
            return
        self.running = None
        current.pop(session, "finished" if call.excinfo is None else "cut short")
        # These go on the report, since that is what xdist sends from its workers.
        report.gradsan_notices = log.notices
        report.gradsan_too_short = []
        if session.history.begun and report.passed:
            report.gradsan_too_short = session.too_short_for()
        _add_complaints(report, "\n\n".join(log.complaints()))


def _add_complaints(report: Any, complaints: str) -> None:
    if not complaints:
        return
    if report.passed:
        report.outcome = "failed"
        report.longrepr = complaints
    elif report.failed and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("gradsan", complaints)

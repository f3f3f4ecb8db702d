"""Watches each test with its fixtures' set-up, and turns findings into failures."""

import ast
import sys
from collections.abc import Generator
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
    for node in syntax.nodes_at(stacks.stack_of(stacks.users_frames(sys._getframe()))):  # noqa: SLF001
        items = [
            item.context_expr
            for a in syntax.enclosing(node)
            if isinstance(a, ast.With)
            for item in a.items
        ]
        if any(syntax.calls(one, *_EXPECTING) for one in (node, *items)):
            return True
    return False


class _TestLedger(FindingLog):
    def __init__(self, ignored: frozenset[str], wanted: frozenset[str]) -> None:
        super().__init__(ignored - wanted)
        self.wanted = wanted
        self.expected: set[str] = set()

    def publish(self, event: str, **fields: object) -> None:
        finding = fields.get("finding")
        if isinstance(finding, Finding) and finding.raises and _is_expected_now():
            self.expected.add(finding.cause)

    def complaints(self) -> list[str]:
        findings = self.findings()
        missing = self.wanted - {finding.kind for finding in findings}
        unwanted = [
            str(one)
            for one in findings
            if one.kind not in self.wanted and one.cause not in self.expected
        ]
        return unwanted + [
            f"gradsan: expected a finding of kind {kind}, and there was none"
            for kind in sorted(missing)
        ]


def _kinds(item: pytest.Item, argument: str) -> frozenset[str]:
    markers = list(item.iter_markers("gradsan"))
    if any(marker.args or marker.kwargs.keys() - {"expect", "ignore"} for marker in markers):
        raise UsageError("the marker takes only expect= and ignore=")
    return frozenset().union(
        *(registry.checked(marker.kwargs.get(argument, ())) for marker in markers)
    )


class Watcher:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.running: tuple[Session, _TestLedger] | None = None
        self.is_in_test = False

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        reports = [report for some in terminalreporter.stats.values() for report in some]
        for report in reports:
            for notice in getattr(report, "gradsan_notices", ()):
                terminalreporter.write_line(
                    text.printable(f"gradsan: in {report.nodeid}, {notice}"), yellow=True
                )
        if short := [
            kinds for report in reports if (kinds := getattr(report, "gradsan_too_short", None))
        ]:
            kinds = listing((kind for some in short for kind in some), 99)
            terminalreporter.write_line(
                f"gradsan: {count(len(short), 'test')} took too few steps to rule out {kinds}"
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        try:
            log = _TestLedger(self.config.ignore | _kinds(item, "ignore"), _kinds(item, "expect"))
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
        if self.is_in_test:  # the report of a subtest
            if call.excinfo is not None and isinstance(call.excinfo.value, Exception):
                self.running[0].explain_crash(call.excinfo.value)
            return
        (session, log), self.running = self.running, None
        if call.excinfo is not None and isinstance(call.excinfo.value, Exception):
            session.explain_crash(call.excinfo.value)
        current.pop(session, "finished" if call.excinfo is None else "cut short")
        # On the report, which xdist sends from its workers.
        report.gradsan_notices = log.notices
        report.gradsan_too_short = (
            session.too_short_for() if session.history.begun and report.passed else []
        )
        if complaints := "\n\n".join(log.complaints()):
            if report.passed:
                report.outcome, report.longrepr = "failed", complaints
            elif report.failed and hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("gradsan", complaints)

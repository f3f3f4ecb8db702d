"""Prints each finding and notice once: while the program runs, or else when it has ended."""

import time

from gradsan.launch.suspicions import LastingSuspicions
from gradsan.model.finding import Finding, Report
from gradsan.report import terminal, text

ERROR_DELAY_SECONDS = 3.0
"""An error's report belongs after its traceback, unless the program lingers, as in a debugger."""
RANKS_DELAY_SECONDS = 1.0
"""Other ranks get a moment to find the same."""


class Reporter:
    def __init__(self, *, concise: bool) -> None:
        self._concise = concise
        self._first_seen: dict[str, float] = {}
        self._shown_causes: set[str] = set()
        self._shown_notices: set[str] = set()
        self._suspicions = LastingSuspicions()

    def show_notices(self, report: Report) -> None:
        for line in self._new_notices(report):
            terminal.show([line])

    def show_findings(self, certain: list[Finding]) -> None:
        now = time.monotonic()
        for finding in certain:
            waited = now - self._first_seen.setdefault(finding.cause, now)
            if finding.cause not in self._shown_causes and waited >= _delay_of(finding):
                self._shown_causes.add(finding.cause)
                terminal.show(self._closed(self._lines_of(finding)))

    def show_lasting(self, suspected: list[Finding], certain: list[Finding]) -> None:
        news = self._suspicions.news(suspected, certain, time.monotonic())
        if news:
            terminal.show(list(map(text.notice_line, news)))

    def show_end(self, report: Report, *, with_tables: bool) -> None:
        lines = self._closed(self._remaining_findings(report))
        lines += self._new_notices(report)
        if with_tables:
            from gradsan.report import tables  # only `memory` and `grads` show any

            lines += tables.of_report(report)
        lines += text.stop_lines(report)
        lines += text.seen_lines(report)
        lines += map(text.notice_line, text.caveats(report))
        # If nothing was watched, a notice has said why, and "no findings" would mislead.
        if report.processes or not report.notices:
            lines.append(text.summary_line(report))
        if lines:
            terminal.show(lines)

    def _remaining_findings(self, report: Report) -> list[text.Line]:
        lines = []
        reminders: list[text.Line] = []
        for finding in report.findings:
            if finding.cause not in self._shown_causes:
                lines += self._lines_of(finding)
            elif finding.severity == "error" and not self._concise:
                reminders += [[], text.finding_lines(finding)[0], [("  (in full above)", "dim")]]
        return lines + reminders

    def _new_notices(self, report: Report) -> list[text.Line]:
        new = [notice for notice in report.notices if notice not in self._shown_notices]
        self._shown_notices.update(new)
        return list(map(text.notice_line, new))

    def _lines_of(self, finding: Finding) -> list[text.Line]:
        if self._concise:
            return text.concise_lines(finding)
        return [[], *text.finding_lines(finding)]

    def _closed(self, lines: list[text.Line]) -> list[text.Line]:
        """With an empty line after them, if they are findings in full."""
        return [*lines, []] if lines and not self._concise else lines


def _delay_of(finding: Finding) -> float:
    if finding.raises:
        return ERROR_DELAY_SECONDS
    return RANKS_DELAY_SECONDS if finding.ranks else 0.0

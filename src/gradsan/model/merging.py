"""One finding per cause, from many processes or machines."""

import dataclasses
from collections.abc import Iterable

from gradsan.model.finding import Finding, Report, Weights


def _cause_anywhere(finding: Finding) -> object:
    """Machines may keep the program in different folders, so a file is known by its name and the line by its text."""
    if finding.origin is None:
        return finding.cause
    name = finding.origin.file.replace("\\", "/").rpartition("/")[2]
    sources = [event.source for event in finding.events if event.site == finding.origin]
    return finding.kind, name, finding.origin.line, tuple(sources[:1])


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    merged: dict[object, Finding] = {}
    for finding in findings:
        first = merged.get(key := _cause_anywhere(finding), finding)
        worst = min(first, finding, key=lambda one: one.priority)
        merged[key] = dataclasses.replace(worst, ranks=sorted({*first.ranks, *finding.ranks}))
    return sorted(merged.values(), key=lambda finding: finding.priority)


def busiest(processes: Iterable[Weights | None]) -> Weights | None:
    """Ranks hold copies of the same weights, so their counts are not added up."""
    return max(
        filter(None, processes),
        key=lambda weights: (weights.updates, weights.trained),
        default=None,
    )


def merge_reports(reports: list[Report]) -> Report:
    return dataclasses.replace(
        reports[0],
        findings=merge_findings(finding for report in reports for finding in report.findings),
        exit_status=next((report.exit_status for report in reports if report.exit_status != 0), 0),
        processes=sum(report.processes for report in reports),
        backward_calls=sum(report.backward_calls for report in reports),
        steps=max(report.steps for report in reports),
        silenced=max(report.silenced for report in reports),
        memory=max(
            filter(None, (r.memory for r in reports)), key=lambda one: one.saved_bytes, default=None
        ),
        gradients=next((report.gradients for report in reports if report.gradients), None),
        weights=busiest(report.weights for report in reports),
        rank_logs=[log for report in reports for log in report.rank_logs],
        compiled=any(report.compiled for report in reports),
        crash=next((report.crash for report in reports if report.crash), None),
        too_short_for=[
            kind
            for kind in reports[0].too_short_for
            if all(kind in r.too_short_for for r in reports)
        ],
        notices=list(dict.fromkeys(notice for report in reports for notice in report.notices)),
    )

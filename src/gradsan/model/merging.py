"""One finding per cause, from many processes or machines."""

import dataclasses
import functools
from collections.abc import Iterable

from gradsan.model.finding import Finding, Report, Weights


def _cause_anywhere(finding: Finding) -> object:
    """Machines may keep the program in different folders, so only a file's name counts."""
    if finding.origin is None:
        return finding.cause
    name = finding.origin.file.replace("\\", "/").rpartition("/")[2]
    sources = [event.source for event in finding.events if event.site == finding.origin]
    return finding.kind, name, finding.origin.line, tuple(sources[:1])


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    merged: dict[object, Finding] = {}
    for finding in findings:
        key = _cause_anywhere(finding)
        first = merged.get(key, finding)
        worst = finding if finding.priority < first.priority else first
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
    return functools.reduce(_merge, reports[1:], _tidied(reports[0]))


def _tidied(report: Report) -> Report:
    notices = list(dict.fromkeys(report.notices))
    return dataclasses.replace(report, findings=merge_findings(report.findings), notices=notices)


def _merge(first: Report, second: Report) -> Report:
    memories = filter(None, (first.memory, second.memory))
    merged = dataclasses.replace(
        first,
        findings=first.findings + second.findings,
        exit_status=second.exit_status if first.exit_status == 0 else first.exit_status,
        processes=first.processes + second.processes,
        backward_calls=first.backward_calls + second.backward_calls,
        steps=max(first.steps, second.steps),
        silenced=max(first.silenced, second.silenced),
        memory=max(memories, key=lambda memory: memory.saved_bytes, default=None),
        gradients=first.gradients or second.gradients,
        weights=busiest((first.weights, second.weights)),
        rank_logs=first.rank_logs + second.rank_logs,
        compiled=first.compiled or second.compiled,
        crash=first.crash or second.crash,
        too_short_for=[kind for kind in first.too_short_for if kind in second.too_short_for],
        notices=first.notices + second.notices,
    )
    return _tidied(merged)

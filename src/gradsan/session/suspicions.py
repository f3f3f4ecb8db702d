"""Findings that the rest of the run may disprove. This is the only place that withdraws one."""

from collections.abc import Callable
from typing import NamedTuple

from gradsan.kinds.interface import Context, Provisional
from gradsan.model.finding import Finding
from gradsan.session.findings import FindingLog

PATIENCE_STEPS = 100
"""In a run that is cut short, "this never happens" counts only after so many steps."""


class Suspicion(NamedTuple):
    verdict: Provisional
    since: int


class Suspicions:
    def __init__(self, log: FindingLog, on_fault: Callable[[str], None]) -> None:
        self._log = log
        self._on_fault = on_fault
        self._by_cause: dict[str, Suspicion] = {}

    def add(self, verdict: Provisional, step: int) -> None:
        self._log.add(verdict.finding, provisional=True, likely=verdict.likely)
        self._by_cause[verdict.finding.cause] = Suspicion(verdict, step)

    def withdraw(self, finding: Finding) -> None:
        self._by_cause.pop(finding.cause, None)
        self._log.retract(finding)

    def review(self, seen: Context) -> None:
        for suspicion in list(self._by_cause.values()):
            if self._is_disproved(suspicion, seen):
                self.withdraw(suspicion.verdict.finding)

    def _is_disproved(self, suspicion: Suspicion, seen: Context) -> bool:
        verdict = suspicion.verdict
        is_young = seen.history.step < suspicion.since + PATIENCE_STEPS
        if verdict.awaits_turn and is_young and seen.ending == "cut short":
            return True
        try:
            return bool(verdict.unless and verdict.unless(seen))
        except Exception:
            self._on_fault(f"checking for {verdict.finding.kind}")
            return True

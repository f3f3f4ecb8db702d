"""Tries the edits of each finding in turn, and keeps those that a run confirms."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from gradsan.fix.usable import unusable
from gradsan.fix.workspace import Workspace
from gradsan.model.finding import CHANGES, Finding, Fix
from gradsan.model.run import Comparison, EditedFiles, Run

MOST_TRIALS = 40
Identity = tuple[object, ...]
"""What stays the same about a finding when edits move lines."""
FixKey = tuple[str, int]
"""A fix's kind, and its number among those of that kind. Its words may change as lines move."""


class Runner(Protocol):
    def run(self, edited: EditedFiles, past: int, as_far_as: int) -> Run: ...


class Baseline(Protocol):
    """The program before an edit."""

    def check(self, after: Run, changes: str, edited: EditedFiles) -> Comparison: ...


@dataclass(frozen=True)
class AppliedFix:
    """A fix whose edit has been applied for a finding."""

    finding: Finding
    fix: Fix
    identity: Identity
    compared: tuple[str, ...] = ()
    """Of edits that only work together, the last has the comparison."""


@dataclass(frozen=True)
class State:
    """The program with some edits, and how it ran."""

    workspace: Workspace
    run: Run
    applied: tuple[AppliedFix, ...] = ()

    @property
    def findings(self) -> dict[Identity, Finding]:
        """Latest first, so that the earliest of several with one identity is the one kept."""
        return {self.identity(finding): finding for finding in reversed(self.run.report.findings)}

    def identity(self, finding: Finding) -> Identity:
        if (origin := finding.origin) is None:
            return finding.kind, *finding.names[:1]
        return finding.kind, origin.file, self.workspace.original_line(origin.file, origin.line)


@dataclass
class Search:
    runner: Runner
    record_baseline: Callable[[EditedFiles, Run], Baseline]
    prefer: list[str]
    say: Callable[[str], None]
    trials: int = 0
    rivals: list[tuple[Finding, State]] = field(default_factory=list)
    """Checked edits that the user may have meant instead."""
    rejected: dict[Identity, dict[FixKey, str]] = field(default_factory=dict)
    """For each finding, the fixes that failed their trials, each with the first reason."""
    _reasons: list[str] = field(default_factory=list)

    def fix_all(self, state: State) -> State:
        for wanted in reversed(state.findings):
            if wanted in state.findings:
                state = self._apply_best_fix(state, wanted) or state
        return state

    def left_over(self, state: State) -> list[Finding]:
        """The findings that remain. A rejected fix is no longer advice, and a note says why."""
        remaining = []
        for finding in state.run.report.findings:
            rejected = self.rejected.get(state.identity(finding), {})
            advice = []
            notes = []
            for fix in finding.fixes:
                if reason := rejected.get(_key(finding, fix)):
                    summary = fix.summary.rstrip(".")
                    notes.append(f'An edit for "{summary}" was tried and rejected: {reason}.')
                else:
                    advice.append(replace(fix, patches=[]))
            remaining.append(replace(finding, fixes=advice, notes=notes + finding.notes))
        return remaining

    def _reject(self, reason: str) -> None:
        self._reasons.append(reason)
        self.say(f"  rejected: {reason}")

    def _ranked(self, finding: Finding) -> list[Fix]:
        return sorted(finding.fixes, key=lambda fix: fix.kind not in self.prefer)

    def _apply_best_fix(self, state: State, wanted: Identity) -> State | None:
        """Takes the first fix that passes. Unless the user chose it, its rivals are tried too."""
        baseline = self.record_baseline(state.workspace.edited, state.run)
        finding = state.findings[wanted]
        ranked = self._ranked(finding)
        for position, fix in enumerate(ranked):
            result = self._check_fix(state, wanted, fix, baseline)
            if result is None:
                continue
            if fix.kind not in self.prefer:
                self._check_rivals(state, wanted, ranked[position + 1 :], baseline)
            return result
        return None

    def _check_rivals(
        self, state: State, wanted: Identity, fixes: list[Fix], baseline: Baseline
    ) -> None:
        for fix in fixes:
            if fix.rival and (result := self._check_fix(state, wanted, fix, baseline)):
                added = result.applied[len(state.applied) :]
                self.rivals.append((state.findings[wanted], replace(result, applied=added)))

    def _check_fix(
        self, start: State, wanted: Identity, fix: Fix, baseline: Baseline
    ) -> State | None:
        self._reasons.clear()
        result = self._try_patches(start, start, wanted, fix, baseline)
        if result is None and self._reasons:
            key = _key(start.findings[wanted], fix)
            self.rejected.setdefault(wanted, {})[key] = self._reasons[0]
        return result

    def _try_patches(
        self, start: State, state: State, wanted: Identity, fix: Fix, baseline: Baseline
    ) -> State | None:
        """Runs a trial of each patch, and goes on to any finding that is new since `start`."""
        finding = state.findings[wanted]
        # A finding that was not certain, or has no step, is only known to be gone once the trial
        # gets as far as the last run did.
        past = state.run.step
        if finding.step and finding.cause in state.run.certain:
            past = finding.step
        site = finding.origin or finding.trigger
        for patch in fix.patches:
            if self.trials >= MOST_TRIALS:
                return None
            self.trials += 1
            self.say(f"trial {self.trials}: {fix.kind} for {finding.kind} at {site}")
            workspace = state.workspace.with_patch(patch)
            run = self.runner.run(workspace.edited, past, state.run.step)
            result = State(workspace, run, (*state.applied, AppliedFix(finding, fix, wanted)))
            if _finding_persists(result):
                self._reject("the finding is still there")
            elif reason := unusable(start.run, run, past):
                self._reject(reason)
            elif done := self._fix_new_findings(start, result, baseline):
                return done
        return None

    def _fix_new_findings(self, start: State, state: State, baseline: Baseline) -> State | None:
        fixed = {applied.identity for applied in state.applied}
        new = [key for key in reversed(state.findings) if key not in start.findings or key in fixed]
        if not new:
            return self._compare(start, state, baseline)
        finding = state.findings[new[0]]
        self.say(f"  behind it: {finding.kind}: {finding.message}")
        for fix in self._ranked(finding):
            if done := self._try_patches(start, state, new[0], fix, baseline):
                return done
        self._reject(f"it leads to a finding, {finding.kind}, that has no checked edit")
        return None

    def _compare(self, start: State, result: State, baseline: Baseline) -> State | None:
        """Checks that the edits since `start` changed no more than the boldest of them declared."""
        added = result.applied[len(start.applied) :]
        declared = [applied.fix.changes or CHANGES[-1] for applied in added]
        changes = max(declared, key=CHANGES.index)
        comparison = baseline.check(result.run, changes, result.workspace.edited)
        if comparison.rejection:
            self._reject(comparison.rejection)
            return None
        steps = result.run.step
        self.say(f"  passed, after {steps} steps" if steps > 1 else "  passed")
        last = replace(result.applied[-1], compared=tuple(comparison.lines))
        return replace(result, applied=(*result.applied[:-1], last))


def _key(finding: Finding, fix: Fix) -> FixKey:
    alike = [other for other in finding.fixes if other.kind == fix.kind]
    return fix.kind, alike.index(fix)


def _finding_persists(state: State) -> bool:
    """Whether a finding that was edited for is still there.

    The last one's line may now be at fault for another variable, as a line with two calls can be.
    That counts as a new finding.
    """
    findings = state.findings
    last = state.applied[-1]
    for applied in state.applied:
        again = findings.get(applied.identity)
        if again is None:
            continue
        if applied.identity != last.identity or again.names[:1] == applied.finding.names[:1]:
            return True
    return False

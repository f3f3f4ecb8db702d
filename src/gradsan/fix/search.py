"""Tries the edits of each finding in turn, and keeps those that a run confirms."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from gradsan.fix.usable import unusable
from gradsan.fix.workspace import Workspace
from gradsan.model.finding import CHANGES, Finding, Fix
from gradsan.model.run import Comparison, EditedFiles, Run

MOST_ROUNDS = 12
MOST_TRIALS = 40
Identity = tuple[object, ...]
FixKey = tuple[str, int]
"""Its kind, and which of that kind it is. Its words may have line numbers in them, which edits change."""


class Runner(Protocol):
    def run(self, edited: EditedFiles, past: int, as_far_as: int) -> Run: ...


class Baseline(Protocol):
    """The program before an edit."""

    def check(self, after: Run, changes: str, edited: EditedFiles) -> Comparison: ...


@dataclass(frozen=True)
class Mend:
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
    mended: tuple[Mend, ...] = ()

    @property
    def findings(self) -> dict[Identity, Finding]:
        """By what stays the same when edits move lines."""
        return {self.identity(finding): finding for finding in reversed(self.run.report.findings)}

    def identity(self, finding: Finding) -> Identity:
        if (origin := finding.origin) is None:
            return finding.kind, *finding.names[:1]
        return finding.kind, origin.file, self.workspace.original_line(origin.file, origin.line)


@dataclass
class Search:
    runner: Runner
    baseline_of: Callable[[EditedFiles, Run], Baseline]
    prefer: list[str]
    say: Callable[[str], None]
    trials: int = 0
    rivals: list[tuple[Finding, State]] = field(default_factory=list)
    """Checked edits that the user may have meant instead."""
    rejected: dict[Identity, dict[FixKey, str]] = field(default_factory=dict)
    """For each finding, the fixes whose edits were tried and failed, each with why its best edit did."""
    _objections: list[str] = field(default_factory=list)

    def mend_all(self, state: State) -> State:
        for wanted in reversed(state.findings):
            if wanted in state.findings:
                state = self._mend(state, wanted) or state
        return state

    def left_over(self, state: State) -> list[Finding]:
        """The findings that no edit has mended. A fix that was rejected is no longer advice, and a note says why."""
        left = []
        for finding in state.run.report.findings:
            rejected = self.rejected.get(state.identity(finding), {})
            advice, notes = [], []
            for fix in finding.fixes:
                if objection := rejected.get(_key(finding, fix)):
                    notes.append(
                        f'An edit for "{fix.summary.rstrip(".")}" was tried and rejected: {objection}.'
                    )
                else:
                    advice.append(replace(fix, patches=[]))
            left.append(replace(finding, fixes=advice, notes=notes + finding.notes))
        return left

    def _reject(self, objection: str) -> None:
        self._objections.append(objection)
        self.say(f"  rejected: {objection}")

    def _ranked(self, finding: Finding) -> list[Fix]:
        return sorted(finding.fixes, key=lambda fix: fix.kind not in self.prefer)

    def _mend(self, state: State, wanted: Identity) -> State | None:
        baseline, finding = (
            self.baseline_of(state.workspace.edited, state.run),
            state.findings[wanted],
        )
        for fix in (ranked := self._ranked(finding)):
            if result := self._checked(state, wanted, fix, baseline):
                for rival in ranked[ranked.index(fix) + 1 :] if fix.kind not in self.prefer else ():
                    if rival.rival and (other := self._checked(state, wanted, rival, baseline)):
                        self.rivals.append(
                            (finding, replace(other, mended=other.mended[len(state.mended) :]))
                        )
                return result
        return None

    def _checked(
        self, start: State, wanted: Identity, fix: Fix, baseline: Baseline
    ) -> State | None:
        def check(result: State) -> State | None:
            changes = max(
                (mend.fix.changes or CHANGES[-1] for mend in result.mended[len(start.mended) :]),
                key=CHANGES.index,
            )
            comparison = baseline.check(result.run, changes, result.workspace.edited)
            if comparison.objection:
                self._reject(comparison.objection)
                return None
            self.say(
                f"  passed, after {result.run.step} steps" if result.run.step > 1 else "  passed"
            )
            last = replace(result.mended[-1], compared=tuple(comparison.lines))
            return replace(result, mended=(*result.mended[:-1], last))

        self._objections.clear()
        result = self._try(start, start, wanted, fix, check)
        if result is None and self._objections:
            self.rejected.setdefault(wanted, {})[_key(start.findings[wanted], fix)] = (
                self._objections[0]
            )
        return result

    def _try(
        self,
        start: State,
        state: State,
        wanted: Identity,
        fix: Fix,
        check: Callable[[State], State | None],
    ) -> State | None:
        """Also mends what shows up behind the finding, since `start`."""
        finding = state.findings[wanted]
        for patch in fix.patches:
            if self.trials >= MOST_TRIALS:
                return None
            self.trials += 1
            self.say(
                f"trial {self.trials}: {fix.kind} for {finding.kind} at {finding.origin or finding.trigger}"
            )
            # What was not certain, or has no step, is only known to be gone where the last run ended.
            past = (
                finding.step
                if finding.step and finding.cause in state.run.certain
                else state.run.step
            )
            workspace = state.workspace.with_patch(patch)
            run = self.runner.run(workspace.edited, past, state.run.step)
            result = State(workspace, run, (*state.mended, Mend(finding, fix, wanted)))
            if any(
                mend.identity in result.findings for mend in result.mended
            ) and not _has_moved_on(result):
                self._reject("the finding is still there")
            elif objection := unusable(start.run, run, past):
                self._reject(objection)
            elif done := self._finish(start, result, check):
                return done
        return None

    def _finish(
        self, start: State, state: State, check: Callable[[State], State | None]
    ) -> State | None:
        mended = {mend.identity for mend in state.mended}
        new = [
            key for key in reversed(state.findings) if key not in start.findings or key in mended
        ]
        if not new:
            return check(state)
        finding = state.findings[new[0]]
        self.say(f"  behind it: {finding.kind}: {finding.message}")
        for fix in (
            self._ranked(finding) if len(state.mended) - len(start.mended) < MOST_ROUNDS else ()
        ):
            if done := self._try(start, state, new[0], fix, check):
                return done
        self._reject(f"it leads to a finding, {finding.kind}, that has no checked edit")
        return None


def _key(finding: Finding, fix: Fix) -> FixKey:
    alike = [other for other in finding.fixes if other.kind == fix.kind]
    return fix.kind, alike.index(fix)


def _has_moved_on(after: State) -> bool:
    """Whether the line that was mended is now at fault for another variable, as a line with two calls may be."""
    *earlier, last = after.mended
    again = after.findings.get(last.identity)
    named = [mend.finding.names[:1] for mend in after.mended if mend.identity == last.identity]
    others_gone = all(
        mend.identity == last.identity or mend.identity not in after.findings for mend in earlier
    )
    return again is not None and others_gone and again.names[:1] not in named

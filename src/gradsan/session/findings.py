"""The findings of one process: one per cause."""

import os
import sys
import traceback
from collections.abc import Collection

from gradsan.fix.rewrite import patches
from gradsan.model.finding import Finding
from gradsan.source.suppression import is_silenced

MOST_FINDINGS = 200


class FindingLog:
    """Keeps findings in memory. A subclass also sends them somewhere."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self.ignored = ignored
        self.certain: dict[str, Finding] = {}
        self.provisional: dict[str, Finding] = {}
        """True of the run so far, and findings if it ends that way."""
        self.silenced: set[str] = set()
        self.notices: list[str] = []
        self.likely: set[str] = set()
        """The provisional causes that count already."""
        self.raised: list[Finding] = []
        """Errors that the program has not been seen to outlive."""
        self._raised_text = ""

    def add(self, finding: Finding, *, provisional: bool = False, likely: bool = False) -> bool:
        """False if it is silenced."""
        cause = finding.cause
        if is_silenced(finding, self.ignored):
            if cause not in self.silenced:
                self.silenced.add(cause)
                self.publish("silenced", cause=cause)
            return False
        self.write_patches(finding)
        if not self._has_room_for(finding):
            self.notice(f"only the first {MOST_FINDINGS} warnings are reported")
            return True
        if cause in self.certain:
            return True
        self.provisional.pop(cause, None)
        if provisional:
            self.provisional[cause] = finding
        else:
            self.certain[cause] = finding
        if likely:
            self.likely.add(cause)
        else:
            self.likely.discard(cause)
        self.publish("finding", finding=finding, provisional=provisional)
        return True

    def _has_room_for(self, finding: Finding) -> bool:
        if finding.raises or finding.cause in self.provisional:
            return True
        return len(self.certain) + len(self.provisional) < MOST_FINDINGS

    def write_patches(self, finding: Finding) -> None:
        patches.realise(finding)

    def retract(self, finding: Finding) -> None:
        if self.provisional.pop(finding.cause, None) or finding.cause in self.silenced:
            self.silenced.discard(finding.cause)
            self.publish("retract", cause=finding.cause)

    def note_error(self, error: BaseException, diagnosis: list[Finding]) -> None:
        self.raised = diagnosis
        self._raised_text = str(error)
        for finding in diagnosis:
            known = self.certain.get(finding.cause)
            if known and known.severity != "error":
                known.severity = "error"
                self.publish("raised", cause=finding.cause)

    def diagnosis_of(self, error: BaseException) -> list[Finding]:
        return self.raised if self._raised_text == str(error) else []

    def note_progress(self) -> None:
        """The program has caught the last error and gone on."""
        raised = self.raised
        self.raised = []
        for finding in raised:
            finding.severity = "warning"
            if finding.cause in self.certain:
                self.certain[finding.cause].severity = "warning"
            self.publish("survived", cause=finding.cause)

    def fault(self, what: str) -> None:
        """Called while an exception of gradsan's own, or of a plug-in, is being handled."""
        if os.environ.get("GRADSAN_DEBUG"):
            traceback.print_exc()
        _, error, trace = sys.exc_info()
        where = traceback.extract_tb(trace)[-1]
        detail = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
        place = f"{os.path.basename(where.filename)}:{where.lineno}"
        self.notice(
            f"stopped {what} after a fault of its own ({detail}, at {place}); the program goes on"
        )

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)
            self.publish("notice", text=text)

    def publish(self, event: str, **fields: object) -> None:
        pass

    def standing(self) -> list[Finding]:
        """The findings that are certain or likely."""
        causes = self.certain.keys() | self.likely
        return [finding for finding in self.findings() if finding.cause in causes]

    def findings(self) -> list[Finding]:
        findings = [*self.certain.values(), *self.provisional.values()]
        return sorted(findings, key=lambda finding: finding.priority)

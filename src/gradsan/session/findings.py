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
        has_room = (
            finding.raises
            or cause in self.provisional
            or len(self.certain) + len(self.provisional) < MOST_FINDINGS
        )
        if not has_room:
            self.notice(f"only the first {MOST_FINDINGS} warnings are reported")
        elif cause not in self.certain:
            self.provisional.pop(cause, None)
            (self.likely.add if likely else self.likely.discard)(cause)
            (self.provisional if provisional else self.certain)[cause] = finding
            self.publish("finding", finding=finding, provisional=provisional)
        return True

    def write_patches(self, finding: Finding) -> None:
        patches.realise(finding)

    def retract(self, finding: Finding) -> None:
        if self.provisional.pop(finding.cause, None) or finding.cause in self.silenced:
            self.silenced.discard(finding.cause)
            self.publish("retract", cause=finding.cause)

    def note_error(self, error: BaseException, diagnosis: list[Finding]) -> None:
        self.raised, self._raised_text = diagnosis, str(error)
        for finding in diagnosis:
            if (known := self.certain.get(finding.cause)) and known.severity != "error":
                known.severity = "error"
                self.publish("raised", cause=finding.cause)

    def diagnosis_of(self, error: BaseException) -> list[Finding]:
        return self.raised if self._raised_text == str(error) else []

    def note_progress(self) -> None:
        """The program has caught the last error and gone on."""
        raised, self.raised = self.raised, []
        for finding in raised:
            for same in (finding, self.certain.get(finding.cause, finding)):
                same.severity = "warning"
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
        """Those that are certain or likely."""
        return [
            one for one in self.findings() if one.cause in self.certain or one.cause in self.likely
        ]

    def findings(self) -> list[Finding]:
        return sorted(
            [*self.certain.values(), *self.provisional.values()],
            key=lambda finding: finding.priority,
        )

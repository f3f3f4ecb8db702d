"""Calls the hooks of detectors, and passes their verdicts on. One that raises is dropped, and no other."""

from collections.abc import Callable, Iterable

from gradsan.kinds.interface import Context, Detector, Provisional, Retraction, Verdict
from gradsan.model.finding import Finding
from gradsan.observe.graph import records
from gradsan.session.findings import FindingLog
from gradsan.session.suspicions import Suspicions

HOOKS = ("on_backward", "after_backward", "on_event", "on_error", "on_end")


class Dispatcher:
    def __init__(
        self, detectors: Iterable[Detector], log: FindingLog, on_fault: Callable[[str], None]
    ) -> None:
        self.log, self.on_fault = log, on_fault
        self.detectors = list(detectors)
        self.suspicions = Suspicions(log, on_fault)
        self._index()

    def _index(self) -> None:
        self._hooked = {
            hook: [
                one
                for one in self.detectors
                if getattr(type(one), hook) is not getattr(Detector, hook)
            ]
            for hook in HOOKS
        }
        self.heard = tuple({kind for one in self._hooked["on_event"] for kind in one.needs})

    def needs(self, kind: type) -> bool:
        """Whether a detector needs events of this type, or of one of its subtypes."""
        needed = (need for one in self.detectors for need in one.needs)
        return any(issubclass(need, kind) or issubclass(kind, need) for need in needed)

    def call(self, hook: str, seen: Context, *subject: object) -> list[Finding]:
        """Gives the certain findings that were not silenced."""
        found: list[Finding] = []
        for detector in self._hooked[hook]:
            if hook in ("on_event", "on_error") and not isinstance(subject[0], detector.needs):
                continue
            try:
                for verdict in getattr(detector, hook)(*subject, seen) or ():
                    found += self._take(verdict, seen, raises=hook == "on_error")
            except Exception:
                self.detectors = [other for other in self.detectors if other is not detector]
                self._index()
                self.on_fault(f"checking for {detector.kind}")
        if hook in ("after_backward", "on_end"):
            self.suspicions.review(seen)
        return found

    def _take(self, verdict: Verdict, seen: Context, *, raises: bool) -> list[Finding]:
        if isinstance(verdict, Retraction):
            self.suspicions.withdraw(verdict.finding)
            return []
        finding = verdict.finding if isinstance(verdict, Provisional) else verdict
        finding.step, finding.raises = finding.step or seen.history.step or None, raises
        if finding.origin in records.inferred:
            finding.evidence = "inferred"
        finding.evidence = finding.evidence or (finding.origin and "observed")
        if isinstance(verdict, Provisional):
            self.suspicions.add(verdict, seen.history.step)
            return []
        return [finding] * self.log.add(finding)

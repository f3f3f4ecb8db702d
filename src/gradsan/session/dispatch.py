"""Calls the hooks of detectors, and passes their verdicts on. A detector that raises is dropped."""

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
        self.log = log
        self.on_fault = on_fault
        self.detectors = list(detectors)
        self.suspicions = Suspicions(log, on_fault)
        self._index()

    def _index(self) -> None:
        self._by_hook: dict[str, list[Detector]] = {}
        for hook in HOOKS:
            self._by_hook[hook] = [each for each in self.detectors if _overrides(each, hook)]
        heard: set[type] = set()
        for detector in self._by_hook["on_event"]:
            heard.update(detector.needs)
        self.heard = tuple(heard)
        """The types of event that some detector listens to."""

    def needs(self, event_type: type) -> bool:
        """Whether a detector needs events of this type, or of one of its subtypes."""
        for detector in self.detectors:
            for needed in detector.needs:
                if issubclass(needed, event_type) or issubclass(event_type, needed):
                    return True
        return False

    def call(self, hook: str, seen: Context, *subject: object) -> list[Finding]:
        """Gives the certain findings that were not silenced."""
        findings: list[Finding] = []
        goes_by_needs = hook in ("on_event", "on_error")
        for detector in self._by_hook[hook]:
            if goes_by_needs and not isinstance(subject[0], detector.needs):
                continue
            try:
                for verdict in getattr(detector, hook)(*subject, seen) or ():
                    if self._take(verdict, seen.history.step, raises=hook == "on_error"):
                        findings.append(verdict)
            except Exception:
                self._drop(detector)
        if hook in ("after_backward", "on_end"):
            self.suspicions.review(seen)
        return findings

    def _drop(self, detector: Detector) -> None:
        self.detectors = [other for other in self.detectors if other is not detector]
        self._index()
        self.on_fault(f"checking for {detector.kind}")

    def _take(self, verdict: Verdict, step: int, *, raises: bool) -> bool:
        """True for a certain finding that is not silenced."""
        if isinstance(verdict, Retraction):
            self.suspicions.withdraw(verdict.finding)
            return False
        if isinstance(verdict, Provisional):
            _complete(verdict.finding, step, raises=raises)
            self.suspicions.add(verdict, step)
            return False
        _complete(verdict, step, raises=raises)
        return self.log.add(verdict)


def _overrides(detector: Detector, hook: str) -> bool:
    return getattr(type(detector), hook) is not getattr(Detector, hook)


def _complete(finding: Finding, step: int, *, raises: bool) -> None:
    """Fills in what a detector need not say itself."""
    finding.raises = raises
    if not finding.step:
        finding.step = step or None
    if finding.origin in records.inferred:
        finding.evidence = "inferred"
    elif finding.origin and not finding.evidence:
        finding.evidence = "observed"

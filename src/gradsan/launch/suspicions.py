"""A suspicion is a finding only when the run ends, but nobody should wait hours to learn of it."""

from gradsan.model.finding import Finding

PATIENCE_SECONDS = 30.0


class LastingSuspicions:
    def __init__(self) -> None:
        self._since: dict[str, float] = {}
        self._told: dict[str, Finding] = {}

    def news(self, suspected: list[Finding], certain: list[Finding], now: float) -> list[str]:
        """A sentence for each that has now stood for a while, or was told and then disproved."""
        self._since = {finding.cause: self._since.get(finding.cause, now) for finding in suspected}
        sentences = []
        for cause in self._told.keys() - self._since.keys():
            finding = self._told.pop(cause)
            if all(other.cause != cause for other in certain):
                sentences.append(f"later steps have disproved that {finding.message}")
        for finding in suspected:
            has_lasted = now >= self._since[finding.cause] + PATIENCE_SECONDS
            if has_lasted and finding.cause not in self._told:
                self._told[finding.cause] = finding
                place = f" ({finding.origin})" if finding.origin else ""
                sentences.append(
                    f"so far, {finding.message}{place}; the full report comes when the run ends"
                )
        return sentences

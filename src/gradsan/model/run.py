"""How a trial went, and how it compares with another."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradsan.model.finding import Report
from gradsan.model.trial import Progress

EditedFiles = Mapping[str, bytes]
"""The contents that a trial runs in place of files, by real path."""
_NETWORK_ERROR = re.compile("connect|network|resolution|gaierror|urlopen|offline", re.IGNORECASE)


@dataclass
class Run:
    report: Report
    progress: list[Progress]
    timed_out: bool
    last_line: str
    """Of what the program printed."""
    certain: set[str]
    """The causes of the findings that did not depend on how the run ended."""
    idle_seconds: float = 0.0
    """If it timed out: how long it had made no step."""
    refused_addresses: list[str] = field(default_factory=list)
    refused_paths: list[str] = field(default_factory=list)

    @property
    def error(self) -> str:
        return self.report.crash.error if self.report.crash else self.last_line

    @property
    def failed_to_connect(self) -> bool:
        return self.crashed and bool(_NETWORK_ERROR.search(f"{self.error} {self.last_line}"))

    @property
    def refused_servers(self) -> list[str]:
        """Without name servers, which libraries ask about this very machine."""
        return [address for address in self.refused_addresses if not address.endswith(":53")]

    @property
    def stopped(self) -> bool:
        return any(process.stopped for process in self.progress)

    @property
    def ended(self) -> bool:
        """By itself."""
        return not (self.stopped or self.timed_out)

    @property
    def step(self) -> int:
        return max((process.step for process in self.progress), default=0)

    @property
    def updates(self) -> int:
        return max((process.updates for process in self.progress), default=0)

    @property
    def status(self) -> int:
        return (self.report.exit_status or 0) if self.ended else 0

    @property
    def crashed(self) -> bool:
        """A program may also choose a status other than 0."""
        if self.status == 0:
            return False
        return self.report.crash is not None or self.status < 0 or len(self.progress) != 1


@dataclass
class Comparison:
    lines: list[str] = field(default_factory=list)
    """What was compared."""
    rejection: str | None = None
    rests_on_values: bool = False
    """The rejection holds only if the program gives the same numbers in every run."""

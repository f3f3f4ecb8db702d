"""Whether the trial of an edit got far enough to show anything."""

from gradsan.model.run import Run
from gradsan.model.trial import NEEDED_STEPS


def unusable(before: Run, after: Run, past: int) -> str | None:
    """Why nothing can be learned from a run. One that ends in another finding may still be mended."""
    if after.report.notices or not after.report.processes:
        return f"the run could not be watched to its end ({'; '.join(after.report.notices) or after.last_line})"
    if after.status and not any(finding.raises for finding in after.report.findings):
        if after.crashed:
            return f"the program failed: {after.report.crash.error if after.report.crash else after.last_line}"
        if after.status != before.status or any(
            finding.raises for finding in before.report.findings
        ):
            return f"the program ended with status {after.status}"
    if (
        after.timed_out
        and after.step <= past + NEEDED_STEPS
        and not (before.timed_out and past == before.step)
    ):
        return "it did not get past the fault in time; raise --timeout"
    return None

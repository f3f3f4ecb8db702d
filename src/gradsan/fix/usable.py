"""Whether the trial of an edit got far enough to show anything."""

from gradsan.model.run import Run
from gradsan.model.trial import NEEDED_STEPS


def unusable(before: Run, after: Run, past: int) -> str | None:
    """Why nothing can be learned from a run. One that ends in another finding is still of use."""
    if after.report.notices or not after.report.processes:
        reason = "; ".join(after.report.notices) or after.last_line
        return f"the run could not be watched to its end ({reason})"
    if after.status and not _ends_in_a_finding(after):
        if after.crashed:
            error = after.report.crash.error if after.report.crash else after.last_line
            return f"the program failed: {error}"
        if after.status != before.status or _ends_in_a_finding(before):
            return f"the program ended with status {after.status}"
    first_run_ended_there = before.timed_out and past == before.step
    if after.timed_out and after.step <= past + NEEDED_STEPS and not first_run_ended_there:
        return "it did not get past the fault in time; raise --timeout"
    return None


def _ends_in_a_finding(run: Run) -> bool:
    return any(finding.raises for finding in run.report.findings)

"""Runs a program as Python would, and reports the faults in its autograd graphs on standard
error."""

from gradsan.cli import running
from gradsan.launch import signals

STRICT_STATUS = 23


def main(arguments: list[str]) -> int:
    parser = running.parser_for("run", __doc__)
    parser.add_argument(
        "--strict", action="store_true", help=f"exit with {STRICT_STATUS} instead of 0 on a finding"
    )
    parser.add_argument(
        "--nan",
        action="store_true",
        help="find the op that makes the first NaN (slow; waits for a GPU)",
    )
    parser.add_argument(
        "--verify", action="store_true", help="check custom Functions (runs them again, eagerly)"
    )
    options, command, config = parser.parse_program(arguments)
    config.nan |= options.nan
    config.verify |= options.verify
    report = running.run(options, command, config)
    if report.exit_status == 0 and report.findings and (options.strict or config.strict):
        return STRICT_STATUS
    return signals.exit_like(report.exit_status or 0)

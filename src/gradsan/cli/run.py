"""Runs a program as Python would, and reports the faults in its autograd graphs on standard error."""

from contextlib import suppress

from gradsan.cli.parsing import ProgramParser
from gradsan.launch import signals, supervisor
from gradsan.model.finding import Report
from gradsan.render import storage, terminal, text

STRICT_STATUS = 23


def main(arguments: list[str]) -> int:
    parser = ProgramParser("run", __doc__)
    parser.add_argument("--json", metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write it as one offline page, with pictures")
    parser.add_argument("--strict", action="store_true", help=f"exit with {STRICT_STATUS} instead of 0 on a finding")
    parser.add_argument(
        "--nan", action="store_true", help="find the op that makes the first NaN (slow; waits for a GPU)"
    )
    parser.add_argument("--verify", action="store_true", help="check custom Functions (runs them again, on copies)")
    options, command, config = parser.parse_program(arguments)
    config.nan |= options.nan
    config.verify |= options.verify
    outputs = [
        (path, render)
        for path, render in [(options.json, storage.to_json), (options.html, storage.to_html)]
        if path is not None
    ]
    for path, _ in outputs:
        storage.check_writable(path, protected=command[1:])

    def save_so_far(report: Report) -> None:
        """So that findings outlive even a kill of this process."""
        if options.json and report.findings and not storage.is_stream(options.json):
            with suppress(OSError):
                storage.write_whole(options.json, storage.to_json(report))

    report = supervisor.run(command, config, save_so_far)
    for path, render in outputs:
        try:
            storage.write_whole(path, render(report))
        except OSError as error:
            terminal.show([text.notice_line(f"cannot write {path}: {error.strerror}")])
    if report.exit_status == 0 and report.findings and (options.strict or config.strict):
        return STRICT_STATUS
    return signals.exit_like(report.exit_status or 0)

"""Shows a saved report again. Several, such as one from each machine, are merged."""

import sys

from gradsan.cli import outputs
from gradsan.cli.parsing import Parser
from gradsan.kinds import diverged_replicas
from gradsan.model.errors import UsageError
from gradsan.model.merging import merge_reports
from gradsan.report import comparison, storage, tables, terminal, text


def main(arguments: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("files", metavar="FILE.json", nargs="+")
    outputs.add_options(parser)
    options = parser.parse_args(arguments)
    reports = [storage.load_report(path) for path in options.files]
    if len(reports) > 1 and any(one.comparison for one in reports):
        raise UsageError(
            "a report of `gradsan compare` cannot be merged with another: give it alone"
        )
    report = merge_reports(reports)
    report.findings += diverged_replicas.compared(report.rank_logs, report.findings)
    for path, render in outputs.chosen(options, protected=options.files):
        try:
            storage.write_whole(path, render(report))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
    if report.comparison:
        terminal.show(comparison.lines_of(report.comparison))
        return 0
    terminal.show(
        tables.of_report(report) + text.report_lines(report, concise=options.format == "concise"),
        sys.stderr,
    )
    return 0

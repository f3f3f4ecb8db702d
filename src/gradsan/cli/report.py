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
    if len(reports) > 1 and any(report.comparison for report in reports):
        raise UsageError(
            "a report of `gradsan compare` cannot be merged with another: give it alone"
        )
    report = merge_reports(reports)
    report.findings += diverged_replicas.compared(report.rank_logs, report.findings)
    outputs.write(outputs.chosen(options, protected=options.files), report)
    if report.comparison:
        terminal.show(comparison.lines_of(report.comparison))
        return 0
    lines = tables.of_report(report)
    lines += text.report_lines(report, concise=options.format == "concise")
    terminal.show(lines, sys.stderr)
    return 0

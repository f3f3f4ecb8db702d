"""What `run`, `memory` and `grads` share: running a program, and saving its report."""

import argparse
from contextlib import suppress

from gradsan.cli import outputs
from gradsan.cli.parsing import ProgramParser, positive
from gradsan.launch import signals, supervisor
from gradsan.launch.config import Config
from gradsan.model.finding import Report
from gradsan.report import storage, terminal, text


def parser_for(name: str, description: str | None) -> ProgramParser:
    parser = ProgramParser(name, description)
    outputs.add_options(parser)
    return parser


def run(options: argparse.Namespace, command: list[str], config: Config, **extra: object) -> Report:
    wanted = outputs.chosen(options, protected=outputs.files_named_in(command))

    def save_so_far(report: Report) -> None:
        """So that findings outlive even a kill of this process."""
        if options.json and report.findings and not storage.is_stream(options.json):
            with suppress(OSError):
                storage.write_whole(options.json, storage.to_json(report))

    report = supervisor.run(
        command, config, save_so_far, concise=options.format == "concise", **extra
    )
    for path, render in wanted:
        try:
            storage.write_whole(path, render(report))
        except OSError as error:
            terminal.show([text.notice_line(f"cannot write {path}: {error.strerror}")])
    return report


def view(name: str, description: str | None, arguments: list[str]) -> int:
    parser = parser_for(name, description)
    parser.add_argument(
        "--steps", type=positive, metavar="N", help="stop the program after this many updates"
    )
    options, command, config = parser.parse_program(arguments)
    if name == "memory":
        config.trace = True  # any step may be the peak
    report = run(options, command, config, view=name, most_steps=options.steps)
    table = report.memory if name == "memory" else report.gradients
    if report.processes and not table:
        notice = "there is nothing to show, since no backward call was seen to succeed"
        terminal.show([text.notice_line(notice)])
    return signals.exit_like(report.exit_status or 0)

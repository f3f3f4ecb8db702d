"""Runs two programs with the same seeds, and tells whether their gradients are the same or where
they first differ.

A side is a command line in quotes, or a baseline that --save has written.
The status is 0 for the same, 1 for different and 2 for no verdict.
"""

import argparse
import os
from contextlib import ExitStack

import gradsan
from gradsan.cli import outputs, trials
from gradsan.cli.parsing import Parser, positive
from gradsan.cli.trials import say
from gradsan.compare import baselines, command_lines, procedure, revisions
from gradsan.compare.command_lines import CommandLine
from gradsan.compare.commands import Command, TrialSettings
from gradsan.compare.sides import Baseline, Program
from gradsan.model.comparison import Comparison
from gradsan.model.errors import UsageError
from gradsan.model.finding import Report
from gradsan.model.recording import Orders
from gradsan.model.words import count, size
from gradsan.report import comparison as comparison_text
from gradsan.report import storage, terminal

_DEFAULT_UPDATES = 20
_USAGE = """%(prog)s [OPTIONS] FIRST SECOND
       %(prog)s [OPTIONS] --against REVISION COMMAND
       %(prog)s [OPTIONS] --save FILE.json COMMAND"""


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    _check_number_of_sides(options)
    given = list(map(_read_side, options.sides))
    protected = _files_read_by(given, options.sides)
    wanted = outputs.chosen(options, protected)
    if options.save:
        storage.check_writable(options.save, [*protected, *(path for path, _ in wanted)])
    orders = _orders(options, [side for side in given if isinstance(side, Baseline)])
    with ExitStack() as cleanup:
        if options.against:
            checkout = revisions.checked_out(options.against, _only_command(given))
            given.insert(0, cleanup.enter_context(checkout))
        sides = _runnable(given, options)
        if not options.save:
            return _show(procedure.compare(sides[0], sides[1], orders, say), wanted)
        assert not isinstance(sides[0], Baseline)
        made = procedure.record_baseline(sides[0], orders, say)
    if isinstance(made, Comparison):
        return _show(made, wanted)
    written = baselines.save(options.save, made)
    say(f"saved {count(len(made.recording.updates), 'update')} to {options.save} ({size(written)})")
    return 0


def _parser() -> Parser:
    parser = Parser("compare", __doc__, _USAGE)
    parser.add_argument(
        "sides", nargs="*", metavar="SIDE", help='such as "python train.py --batch 8", or base.json'
    )
    parser.add_argument(
        "--against", metavar="REVISION", help="compare the command on this git revision with it now"
    )
    parser.add_argument(
        "--save", metavar="FILE.json", help="run one command, and keep it as a baseline"
    )
    parser.add_argument(
        "--updates", type=positive, metavar="N", help="how many optimizer updates (default 20)"
    )
    parser.add_argument("--no-dropout", action="store_true", help="switch dropout off in both runs")
    parser.add_argument("--json", metavar="FILE", help="write the comparison as JSON")
    parser.add_argument("--html", metavar="FILE", help="write it as one offline page, with plots")
    parser.set_defaults(sarif=None)
    trials.add_options(parser, timeout="for each update")
    return parser


def _check_number_of_sides(options: argparse.Namespace) -> None:
    if options.save and options.against:
        raise UsageError(
            "--save and --against do not go together: check that revision out, and save it there"
        )
    if options.save and not options.save.lower().endswith(".json"):
        raise UsageError(f"a baseline is known by its ending, so call it {options.save}.json")
    if options.save and (options.json or options.html):
        raise UsageError("--save compares nothing, so there is no report for --json or --html")
    takes_one_side = options.save or options.against
    if len(options.sides) == (1 if takes_one_side else 2):
        return
    wanted = "one command" if takes_one_side else "two sides"
    example = 'gradsan compare "python old.py" "python new.py"'
    raise UsageError(
        f"expected {wanted}, not {len(options.sides)}. Put each command in quotes, as in: {example}"
    )


def _read_side(text: str) -> CommandLine | Baseline:
    is_one_word = len(text.split()) == 1 or os.path.isfile(text)
    if is_one_word and text.lower().endswith(".json"):
        return baselines.load(text)
    return command_lines.parse(text)


def _only_command(given: list[CommandLine | Baseline]) -> CommandLine:
    if isinstance(given[0], Baseline):
        raise UsageError("--against and --save need a command, not a baseline")
    return given[0]


def _files_read_by(given: list[CommandLine | Baseline], texts: list[str]) -> set[str]:
    words = list(texts)
    for side in given:
        if isinstance(side, CommandLine):
            words += [*side.words, *side.variables.values()]
    return outputs.files_named_in(words)


def _orders(options: argparse.Namespace, saved: list[Baseline]) -> Orders:
    """A command is run as the baseline was."""
    settings = {baseline.recording.without_dropout for baseline in saved}
    if options.no_dropout:
        settings.add(True)
    if len(settings) > 1:
        raise UsageError(
            "a baseline was saved with dropout at work: save it again with --no-dropout"
        )
    lengths = [len(baseline.recording.updates) for baseline in saved]
    if options.updates:
        lengths.append(options.updates)
    updates = min(lengths, default=_DEFAULT_UPDATES)
    if options.updates and updates < options.updates:
        say(f"a baseline has only {count(updates, 'update')}, so no more are compared")
    return Orders(updates, without_dropout=True in settings)


def _runnable(
    given: list[CommandLine | Baseline], options: argparse.Namespace
) -> list[Program | Baseline]:
    if options.save:
        _only_command(given)
    saved: list[Program | Baseline] = [side for side in given if isinstance(side, Baseline)]
    if len(saved) == len(given):
        return saved
    shared = TrialSettings(
        trials.agreed_containment(options), options.timeout, _show_progress, trials.tell_refusal
    )
    return [side if isinstance(side, Baseline) else Command(side, shared) for side in given]


def _show_progress(updates: int, wanted: int) -> None:
    terminal.status(f"  update {updates} of {wanted}")


def _show(comparison: Comparison, wanted: outputs.Wanted) -> int:
    terminal.status("")
    terminal.show([[], *comparison_text.lines_of(comparison)])
    report = Report(
        [],
        versions={"gradsan": gradsan.__version__},
        exit_status=comparison.status,
        comparison=comparison,
    )
    outputs.write(wanted, report)
    return comparison.status

"""Runs a program, tries an edit for each finding by running it again, and prints the edits that
work as a diff."""

import os
import sys
from functools import partial

from gradsan.cli import trials
from gradsan.cli.parsing import ProgramParser, positive
from gradsan.cli.trials import say
from gradsan.fix.search import AppliedFix, Search, State
from gradsan.fix.workspace import Workspace
from gradsan.model.run import Run
from gradsan.model.site import short_path
from gradsan.model.words import count, listing
from gradsan.report import terminal, text
from gradsan.trials.baseline import Baseline
from gradsan.trials.runner import Runner

PREFERABLE = (
    "detach",
    "reset",
    "recompute",
    "sum",
    "retain",
    "create-graph",
    "reorder",
    "reconnect",
    "register",
    "make-leaf",
    "retain-grad",
    "release",
)


def main(arguments: list[str]) -> int:
    parser = ProgramParser("fix", __doc__)
    parser.add_argument("--write", action="store_true", help="apply the diff")
    parser.add_argument(
        "--prefer",
        action="append",
        default=[],
        choices=PREFERABLE,
        help="try this kind of fix first",
    )
    parser.add_argument(
        "--steps", type=positive, default=5000, metavar="N", help="how long to look (default 5000)"
    )
    trials.add_options(parser)
    options, command, config = parser.parse_program(arguments)
    runner = trials.runner_for(options, command, config)
    say("running it as it is")
    first = runner.run({})
    if not first.report.findings:
        return _nothing_found(first, runner)
    search = Search(runner, partial(Baseline, runner, say=say), options.prefer, say)
    state = search.fix_all(State(Workspace(), first))
    if state.applied:
        rivals = _rivals(state, search)
        _show(state, rivals)
        if options.write:
            _write(state, rivals)
        else:
            say("no file was changed; --write applies this diff")
    left = search.left_over(state)
    if not left:
        return 0
    for finding in left:
        terminal.show([[], *text.finding_lines(finding), []])
    sentence = f"no safe edit is known for {count(len(left), 'finding')}"
    if all(finding.fixes for finding in left):
        sentence += "; the advice above says what to change"
    say(sentence)
    return 1


def _rivals(state: State, search: Search) -> list[tuple[AppliedFix, State]]:
    """The other edits that also worked, each with the one that was taken in its place."""
    rivals = []
    for applied in state.applied:
        for finding, other in search.rivals:
            if finding is applied.finding:
                rivals.append((applied, other))
    return rivals


def _write(state: State, rivals: list[tuple[AppliedFix, State]]) -> None:
    state.workspace.write()
    say(f"wrote {listing(map(short_path, state.workspace.edited), 10)}")
    for applied, other in rivals:
        again = f"undo this edit and run again with --prefer {other.applied[0].fix.kind}"
        say(f"it took {applied.fix.kind} for {applied.finding.kind}; to get the other, {again}")


def _nothing_found(run: Run, runner: Runner) -> int:
    trials.require_progress(run, runner)
    if run.report.notices or not run.report.processes:  # it was not watched, or not to its end
        terminal.show(text.report_lines(run.report))
        return 1
    steps = run.step - 1 if run.stopped else run.step  # it was stopped as a step began
    sentence = f"nothing to fix in {count(steps, 'step')}"
    if run.timed_out:
        sentence += "; --timeout looks longer"
    elif run.stopped:
        sentence += "; --steps looks longer"
    say(sentence)
    return 0


def _show(state: State, rivals: list[tuple[AppliedFix, State]]) -> None:
    terminal.status("")
    terminal.show_diff(_heading(state), state.workspace.diff(), sys.stdout)
    if state.workspace.root != os.path.realpath(os.getcwd()):
        say(f"the paths in this diff start at {state.workspace.root}")
    for _, other in rivals:
        kind = other.applied[0].fix.kind
        say(
            "the run cannot tell whether you mean that or this,"
            f" which also works (--prefer {kind}):"
        )
        terminal.show_diff(_heading(other), other.workspace.diff(), sys.stderr)


def _heading(state: State) -> str:
    rows = []
    for applied in state.applied:
        rows += [
            f"{applied.finding.kind}: {applied.finding.message}",
            f"{applied.fix.summary} {applied.fix.effect}",
        ]
        rows += [f"  {line}" for line in applied.compared]
    return "".join(f"# {row}\n" for row in dict.fromkeys(rows))

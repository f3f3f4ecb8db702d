"""Runs a program, tries an edit for each finding by running it again, and prints the edits that work as a diff."""

import os
import sys
from functools import partial

from gradsan.cli import trials
from gradsan.cli.parsing import ProgramParser, positive
from gradsan.cli.trials import say
from gradsan.fix.search import Mend, Search, State
from gradsan.fix.workspace import Workspace
from gradsan.model.run import Run
from gradsan.model.site import short_path
from gradsan.model.words import count, listing
from gradsan.report import terminal, text
from gradsan.trials.baseline import Baseline
from gradsan.trials.runner import Runner

PREFERABLE = (
    *(
        "detach",
        "reset",
        "recompute",
        "sum",
        "retain",
        "create-graph",
        "reorder",
        "reconnect",
        "register",
    ),
    *("make-leaf", "retain-grad", "release"),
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
    state = search.mend_all(State(Workspace(), first))
    rivals = [
        (mend, other)
        for mend in state.mended
        for finding, other in search.rivals
        if finding is mend.finding
    ]
    if state.mended:
        _show(state, rivals)
        if options.write:
            state.workspace.write()
            say(f"wrote {listing(map(short_path, state.workspace.edited), 10)}")
            for mend, other in rivals:
                again = f"undo this edit and run again with --prefer {other.mended[0].fix.kind}"
                say(f"it took {mend.fix.kind} for {mend.finding.kind}; to get the other, {again}")
        else:
            say("no file was changed; --write applies this diff")
    left = search.left_over(state)
    for finding in left:
        terminal.show([[], *text.finding_lines(finding), []])
    if left:
        advice = (
            "; the advice above says what to change"
            if all(finding.fixes for finding in left)
            else ""
        )
        say(f"no safe edit is known for {count(len(left), 'finding')}{advice}")
    return int(bool(left))


def _nothing_found(run: Run, runner: Runner) -> int:
    trials.require_progress(run, runner)
    if run.report.notices or not run.report.processes:  # it was not watched, or not to its end
        terminal.show(text.report_lines(run.report))
        return 1
    limit = (
        "; --timeout looks longer"
        if run.timed_out
        else "; --steps looks longer"
        if run.stopped
        else ""
    )
    say(f"nothing to fix in {count(run.step - run.stopped, 'step')}{limit}")
    return 0


def _show(state: State, rivals: list[tuple[Mend, State]]) -> None:
    terminal.status("")
    terminal.show_diff(_heading(state), state.workspace.diff(), sys.stdout)
    if state.workspace.root != os.path.realpath(os.getcwd()):
        say(f"the paths in this diff start at {state.workspace.root}")
    for _, other in rivals:
        kind = other.mended[0].fix.kind
        say(
            f"the run cannot tell whether you mean that or this, which also works (--prefer {kind}):"
        )
        terminal.show_diff(_heading(other), other.workspace.diff(), sys.stderr)


def _heading(state: State) -> str:
    rows = []
    for mend in state.mended:
        rows += [
            f"{mend.finding.kind}: {mend.finding.message}",
            f"{mend.fix.summary} {mend.fix.effect}",
        ]
        rows += [f"  {line}" for line in mend.compared]
    return "".join(f"# {row}\n" for row in dict.fromkeys(rows))

"""What the commands that run trials share: options, consent, and why a trial showed nothing."""

import argparse
import signal
import sys

from gradsan.cli.parsing import positive
from gradsan.launch.config import Config
from gradsan.model.errors import UsageError
from gradsan.model.run import Run
from gradsan.model.site import short_path
from gradsan.model.words import count, listing
from gradsan.report import terminal
from gradsan.trials.runner import Runner
from gradsan.trials.sandbox import probing
from gradsan.trials.sandbox.containment import Containment
from gradsan.trials.starting import input_file

_OPEN_NETWORK = "--allow-network lets it, and each trial then repeats what the program sends"


def say(sentence: str) -> None:
    terminal.status("")
    terminal.show([[("gradsan: ", "bold"), (sentence, "")]])


def add_options(parser: argparse.ArgumentParser, timeout: str = "for each run") -> None:
    parser.add_argument(
        "--timeout", type=positive, default=300, metavar="SECONDS", help=f"{timeout} (default 300)"
    )
    parser.add_argument(
        "--allow-network",
        action="store_true",
        help="let trials reach servers; each repeats what the program sends",
    )
    parser.add_argument(
        "--uncontained",
        action="store_true",
        help="run even if this system cannot keep trials from files and servers",
    )


def runner_for(options: argparse.Namespace, command: list[str], config: Config) -> Runner:
    containment = agreed_containment(options)
    return Runner(
        command, config, options.steps, options.timeout, containment, _show_step, tell_refusal
    )


def agreed_containment(options: argparse.Namespace) -> Containment:
    # Leaving by an exception lets the running trial be ended too.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    containment = probing.strongest(allows_network=options.allow_network)
    if containment.gaps and not options.uncontained:
        _ask_for_consent(containment)
    say(f"your program will run several times, with its output hidden. {_promise(containment)}")
    return containment


def _show_step(step: int) -> None:
    terminal.status(f"  step {step}")


def _ask_for_consent(containment: Containment) -> None:
    gaps = " and ".join(containment.gaps)
    risk = f"this system cannot contain a trial, so each run of your program may {gaps}"
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError(f"{risk}. Nothing was run; --uncontained accepts that risk")
    say(f"{risk}. Run it all the same? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UsageError("nothing was run")


def _promise(containment: Containment) -> str:
    if containment.gaps:
        return f"It is NOT contained, and may {' and '.join(containment.gaps)}."
    files = "What it writes, deletes or renames lands in a scratch layer."
    if not containment.has_mounts:
        files = (
            "What Python writes, deletes or renames lands in a scratch layer,"
            " and other writes are refused."
        )
    if containment.allows_network:
        return f"{files} It may reach servers, in every run."
    return f"{files} It reaches no server."


def tell_refusal(address: str) -> None:
    say(f"  the program was kept from reaching {address}; {_OPEN_NETWORK}")


def require_progress(run: Run, runner: Runner) -> None:
    """A run without findings must not read as clean if it failed, hung or never trained."""
    failure = _failure(run, runner.most_seconds)
    if failure:
        raise UsageError(". ".join([failure, *_likely_causes(run, runner.containment)]))


def _failure(run: Run, most_seconds: float) -> str | None:
    last_words = f": {run.last_line.rstrip('.')}" if run.last_line else ""
    if run.crashed:
        cause = run.error.rstrip(".") or run.status
        return f"the program failed, and not for a cause that gradsan knows: {cause}"
    if run.timed_out and not run.step:
        waited = f"{most_seconds:g} seconds (--timeout waits longer)"
        return f"the program made no step in {waited}{last_words}"
    if run.timed_out and run.idle_seconds > most_seconds / 2:
        waited = f"{run.idle_seconds:.0f} seconds (--timeout waits longer)"
        return f"the program got no further than step {run.step} in {waited}{last_words}"
    if run.status:
        steps = count(run.step, "step")
        return f"the program ended with status {run.status} after {steps}{last_words}"
    if run.report.processes and not run.step:
        return "the program ended without a backward call, so nothing was checked"
    return None


def _likely_causes(run: Run, containment: Containment) -> list[str]:
    causes = []
    if run.failed_to_connect and not containment.allows_network:
        causes.append("A trial reaches no server unless you pass --allow-network")
    if run.refused_paths:
        paths = listing(map(short_path, reversed(run.refused_paths)))
        causes.append(
            f"It was kept from changing {paths}: here, only Python's usual writes are redirected"
        )
    ended_at_once = run.ended and not run.step and not run.crashed
    if "EOFError" in run.error or (ended_at_once and input_file() is None):
        causes.append(
            "Trials get no input from a pipe or a terminal;"
            " if the program needs some, give it as `< FILE`"
        )
    return causes

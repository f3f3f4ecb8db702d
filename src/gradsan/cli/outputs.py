"""The options that say in which forms a report is wanted."""

import argparse
import importlib
import os
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial

from gradsan.model.errors import UsageError
from gradsan.model.finding import Report
from gradsan.report import storage

_SEPARATORS = re.compile(r"""[\s=,:;@<'"\[\]]+""")
Wanted = list[tuple[str, Callable[[Report], str]]]
"""Each file, with what makes its text."""
_WRITERS = {
    "json": ("storage", "to_json"),
    "html": ("page", "report_page"),
    "sarif": ("sarif", "to_sarif"),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the report as JSON")
    parser.add_argument(
        "--html", metavar="FILE", help="write it as one offline page, with pictures"
    )
    parser.add_argument(
        "--sarif", metavar="FILE", help="write it as SARIF, for an editor or a pull request"
    )
    parser.add_argument(
        "--format", choices=("full", "concise"), default="full", help="concise: one line a finding"
    )


def files_named_in(arguments: Iterable[str]) -> set[str]:
    """All that a command may read by name: FILE, --option=FILE, -oFILE, @FILE, and its input."""
    names = {"/dev/stdin"}
    for argument in arguments:
        names |= {argument, argument.partition("=")[2], *_SEPARATORS.split(argument)}
        if argument.startswith("-") and not argument.startswith("--"):
            names.add(argument[2:])
    return set(map(os.path.expanduser, names - {""}))


def chosen(options: argparse.Namespace, protected: Collection[str]) -> Wanted:
    """A bad path or a missing package shows now, and not after a long run."""
    wanted = []
    taken: dict[str, str] = {}
    for option in _WRITERS:
        path = getattr(options, option)
        if path is None:
            continue
        storage.check_writable(path, protected)
        for other, other_path in taken.items():
            if storage.is_same_file(path, other_path):
                raise UsageError(
                    f"--{other} and --{option} both name {path},"
                    " so one report would replace the other"
                )
        taken[option] = path
        wanted.append((path, _renderer(option)))
    return wanted


def _renderer(option: str) -> Callable[[Report], str]:
    module, function = _WRITERS[option]
    render: Callable[..., str] = getattr(
        importlib.import_module(f"gradsan.report.{module}"), function
    )
    if option != "sarif":
        return render
    from gradsan.kinds import registry  # most runs start without loading the kinds here

    return partial(render, manual=registry.manual)


def write(wanted: Wanted, report: Report) -> None:
    for path, render in wanted:
        try:
            storage.write_whole(path, render(report))
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None

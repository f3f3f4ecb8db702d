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
    """All that a command may read by name: FILE, --option=FILE, -oFILE, @FILE, one of a list, and its input."""
    names = {"/dev/stdin"}
    for argument in arguments:
        names |= {argument, argument.partition("=")[2], *_SEPARATORS.split(argument)}
        if argument.startswith("-") and not argument.startswith("--"):
            names.add(argument[2:])
    return set(map(os.path.expanduser, names - {""}))


def chosen(
    options: argparse.Namespace, protected: Collection[str]
) -> list[tuple[str, Callable[[Report], str]]]:
    """Each file with what makes its text. A bad path or a missing package shows now, and not after a long run."""
    found = []
    taken: dict[str, str] = {}
    for option, (module, function) in _WRITERS.items():
        if (path := getattr(options, option)) is None:
            continue
        storage.check_writable(path, protected)
        for other, other_path in taken.items():
            if storage.is_same_file(path, other_path):
                raise UsageError(
                    f"--{other} and --{option} both name {path}, so one report would replace the other"
                )
        taken[option] = path
        render = getattr(importlib.import_module(f"gradsan.report.{module}"), function)
        if option == "sarif":
            from gradsan.kinds import registry  # most runs start without loading the kinds here

            render = partial(render, manual=registry.manual)
        found.append((path, render))
    return found

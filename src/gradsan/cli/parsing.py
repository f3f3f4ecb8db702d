"""What the commands share in reading their arguments."""

import argparse
from pathlib import Path
from typing import NoReturn

from gradsan.launch import command, config
from gradsan.model.errors import UsageError

_NOT_A_SCRIPT = ("-m", "--")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(f"gradsan {name}", usage, description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


class ProgramParser(Parser):
    """For a command whose options are followed by a program, which gets all further words."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(
            name, description, "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -- COMMAND) [ARGS]"
        )
        self.add_argument(
            "--ignore",
            metavar="KIND",
            action="append",
            default=[],
            help="do not look for this kind",
        )
        self.add_argument(
            "--trace", action="store_true", help="trace every step, not a sample (slows small ops)"
        )
        self.add_argument(
            "--eager",
            action="store_true",
            help="switch torch.compile off (slower; may round otherwise)",
        )

    def parse_program(
        self, arguments: list[str]
    ) -> tuple[argparse.Namespace, list[str], config.Config]:
        start = self._start_of_program(arguments)
        options = self.parse_args(arguments[:start])
        words = arguments[start:]
        ignored: list[str] = []
        for given in options.ignore:
            ignored += map(str.strip, given.split(","))
        kinds = config.kinds(ignored)
        program = command.resolve(words)
        folders = [Path()]
        if words[0] not in _NOT_A_SCRIPT:
            folders.insert(0, Path(words[0]).parent)
        settings = config.load(*folders)
        settings.ignore |= kinds
        settings.trace |= options.trace
        settings.eager |= options.eager
        return options, program, settings

    def _start_of_program(self, arguments: list[str]) -> int:
        with_value: set[str] = set()
        for action in self._actions:
            if action.nargs != 0:
                with_value.update(action.option_strings)
        position = 0
        while position < len(arguments):
            argument = arguments[position]
            if not argument.startswith("-") or argument in _NOT_A_SCRIPT:
                break
            position += 2 if argument in with_value else 1
        return position

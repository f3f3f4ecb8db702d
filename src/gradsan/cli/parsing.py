"""What the commands share in reading their arguments."""

import argparse
from pathlib import Path
from typing import NoReturn

from gradsan.launch import command, config
from gradsan.model.errors import UsageError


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
    """For a command whose options are followed by a program. All that comes after that is the program's."""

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
        with_value = {
            flag for action in self._actions if action.nargs != 0 for flag in action.option_strings
        }
        split = 0
        while (
            split < len(arguments)
            and arguments[split].startswith("-")
            and arguments[split] not in ("-m", "--")
        ):
            split += 2 if arguments[split] in with_value else 1
        options, words = self.parse_args(arguments[:split]), arguments[split:]
        ignored = config.kinds(
            [kind.strip() for given in options.ignore for kind in given.split(",")]
        )
        program = command.resolve(words)
        settings = config.load(
            *([] if words[0] in ("-m", "--") else [Path(words[0]).parent]), Path()
        )
        settings.ignore |= ignored
        settings.trace |= options.trace
        settings.eager |= options.eager
        return options, program, settings

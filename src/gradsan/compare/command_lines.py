"""A command line that was given as one argument."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field

from gradsan.launch import command
from gradsan.model.errors import UsageError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_OPERATORS = frozenset("();<>|&")


@dataclass
class CommandLine:
    label: str
    words: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    """Those that it sets before the program's name."""
    folder: str | None = None
    moved: dict[str, str] = field(default_factory=dict)
    """For another revision: maps the working tree to the copy from which modules are imported."""


def parse(text: str) -> CommandLine:
    """Avoids a shell where it can: PYTHONPATH=... there would replace gradsan's own path."""
    is_posix = os.name == "posix"
    try:
        words = shlex.split(text, posix=is_posix)
    except ValueError as error:
        raise UsageError(f"cannot read the command {text!r}: {str(error).lower()}") from None
    if is_posix and _needs_shell(text):
        return CommandLine(text, ["/bin/sh", "-c", text], {"PATH": _path_with_own_programs()})
    variables = _pop_variables(words)
    if not words:
        raise UsageError(f"the command {text!r} names nothing to run")
    words = [_expanded(word) for word in words]
    is_script = words[0].lower().endswith((".py", ".ipynb")) or words[0] == "-m"
    resolved = command.resolve(words if is_script else ["--", *words])
    if words[0] in ("python", "python3") and _lacks_torch(resolved[0], variables):
        # gradsan was started from an environment that is not activated.
        resolved[0] = sys.executable
    return CommandLine(text, resolved, variables)


def _needs_shell(text: str) -> bool:
    unquoted = _QUOTED.sub("", text)
    return not _OPERATORS.isdisjoint(unquoted)


def _pop_variables(words: list[str]) -> dict[str, str]:
    """Takes `env` and assignments such as SEED=1 off the front of the words."""
    variables = {}
    while words and (words[0] == "env" or _ASSIGNMENT.fullmatch(words[0])):
        name, _, value = words.pop(0).partition("=")
        if name != "env":
            variables[name] = _expanded(value)
    return variables


def _expanded(word: str) -> str:
    return os.path.expanduser(os.path.expandvars(word))


def _lacks_torch(python: str, variables: dict[str, str]) -> bool:
    question = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    done = subprocess.run([python, "-c", question], env=os.environ | variables, capture_output=True)
    return done.returncode != 0


def _path_with_own_programs() -> str:
    """The environment's own programs are found also when it is not activated."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])

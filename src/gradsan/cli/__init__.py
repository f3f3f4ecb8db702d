"""The command line: one module per command, each with `main(arguments) -> exit status`."""

import atexit
import gc
import importlib
import os
import sys

import gradsan
from gradsan.model.errors import UsageError

COMMANDS = {
    "run": "run a program and report the faults in its autograd graphs",
    "fix": "print a diff that mends those faults, checked by running it",
    "compare": "tell whether two programs give the same gradients, and where they part",
    "memory": "show which lines and modules hold the memory",
    "grads": "show the gradient of each layer, and why a layer has none",
    "report": "show saved reports again, merged",
    "explain": "show the manual page of a kind of finding",
    "ops": "show what each op saves for backward",
}


def _help() -> str:
    rows = "".join(f"  {name:9}{summary}\n" for name, summary in COMMANDS.items())
    purpose = str(gradsan.__doc__).splitlines()[0]
    usage = "usage: gradsan COMMAND [--help] ..."
    return f"{usage}\n\n{purpose}\n\n{rows}\nStart with: gradsan run train.py"


def _run(command: str, arguments: list[str]) -> int:
    if command in ("-h", "--help"):
        print(_help())
        return 0
    if command == "--version":
        print(f"gradsan {gradsan.__version__}")
        return 0
    if command not in COMMANDS:
        hint = f"try {', '.join(COMMANDS)}"
        if command.endswith(".py"):
            hint = f"did you mean: gradsan run {command}"
        raise UsageError(f"unknown command {command!r}; {hint}")
    status: int = importlib.import_module(f"gradsan.cli.{command}").main(arguments)
    return status


def main(arguments: list[str] | None = None) -> int:
    if arguments is None:
        # The process is gradsan's own, and most of what it makes lives as long as it does.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)  # or Python searches all of that for cycles on its way out
        arguments = sys.argv[1:]
    command, *rest = arguments or ["--help"]
    try:
        status = _run(command, rest)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"gradsan: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        print(
            f"gradsan: this needs a package that is not installed: pip install {error.name}",
            file=sys.stderr,
        )
        return 2
    except BrokenPipeError:  # as in `gradsan ops | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130

"""What to run, checked before anything starts."""

import importlib.util
import os
import re
import shutil
import sys

from gradsan.model.errors import UsageError
from gradsan.versions import too_old


def resolve(words: list[str]) -> list[str]:
    """From SCRIPT [ARGS], -m MODULE [ARGS] or -- COMMAND [ARGS]."""
    if len(words) < 1 + (words[:1] in (["-m"], ["--"])):
        raise UsageError("nothing to run: give a SCRIPT, -m MODULE or -- COMMAND")
    if words[0] == "--":
        # The environment's own programs are found also when it is not activated.
        beside = os.path.dirname(sys.executable)
        if (program := shutil.which(words[1]) or shutil.which(words[1], path=beside)) is None:
            raise UsageError(f"command not found: {words[1]}")
        return [program, *words[2:]]
    if words[0] == "-m":
        sys.path.insert(0, os.getcwd())
        try:
            found = words[1][:1].isalnum() or words[1][:1] == "_"
            if not (found and importlib.util.find_spec(words[1].partition(".")[0])):
                raise UsageError(f"no module named {words[1]!r}")
        finally:
            del sys.path[0]
    elif not os.path.exists(words[0]):
        hint = (
            f"; to run a command, write: gradsan run -- {words[0]} ..."
            if shutil.which(words[0])
            else ""
        )
        raise UsageError(f"no such script: {words[0]}{hint}")
    elif words[0].endswith(".ipynb"):
        raise UsageError(
            f"{words[0]} is a notebook: put `%load_ext gradsan` in its first cell instead"
        )
    require_torch()
    return [sys.executable, *words]


def require_torch() -> str | None:
    """Says so if it is too old. It reads the version without the seconds that importing torch takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError(
            f"torch is not installed for {sys.executable}: install gradsan into the environment that you train in"
        )
    try:
        with open(
            os.path.join(os.path.dirname(spec.origin), "version.py"), encoding="utf-8"
        ) as file:
            version = re.search(r"__version__\s*=\s*['\"]([^'\"]+)", file.read())
    except OSError:
        return None
    return too_old(version[1]) if version else None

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
    if words in ([], ["-m"], ["--"]):
        raise UsageError("nothing to run: give a SCRIPT, -m MODULE or -- COMMAND")
    if words[0] == "--":
        return [_find_program(words[1]), *words[2:]]
    if words[0] == "-m":
        _require_module(words[1])
    else:
        _require_script(words[0])
    require_torch()
    return [sys.executable, *words]


def _find_program(name: str) -> str:
    # The environment's own programs are found also when it is not activated.
    beside_python = os.path.dirname(sys.executable)
    program = shutil.which(name) or shutil.which(name, path=beside_python)
    if program is None:
        raise UsageError(f"command not found: {name}")
    return program


def _require_module(name: str) -> None:
    package = name.partition(".")[0]
    is_a_name = package[:1].isalnum() or package.startswith("_")
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    try:
        if not is_a_name or importlib.util.find_spec(package) is None:
            raise UsageError(f"no module named {name!r}")
    finally:
        del sys.path[0]


def _require_script(path: str) -> None:
    if not os.path.exists(path):
        message = f"no such script: {path}"
        if shutil.which(path):
            message += f"; to run a command, write: gradsan run -- {path} ..."
        raise UsageError(message)
    if path.endswith(".ipynb"):
        raise UsageError(f"{path} is a notebook: put `%load_ext gradsan` in its first cell instead")


def require_torch() -> str | None:
    """Says so if it is too old. It does not import torch, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError(
            f"torch is not installed for {sys.executable}:"
            " install gradsan into the environment that you train in"
        )
    path = os.path.join(os.path.dirname(spec.origin), "version.py")
    try:
        with open(path, encoding="utf-8") as file:
            version = re.search(r"__version__\s*=\s*['\"]([^'\"]+)", file.read())
    except OSError:
        return None
    return too_old(version[1]) if version else None

"""Runs a program as if some of its files had other contents, for the trial of a fix."""

import io
import linecache
import os
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from types import CodeType
from typing import IO

from gradsan.source import files


def install(replacements: dict[str, str]) -> None:
    """`replacements` gives, for the real path of a file, the file that has its new contents."""
    for path, stand_in in replacements.items():
        with open(stand_in, "rb") as file:
            data = file.read()
        files.overlay[path] = data
        lines = decode_source(data).splitlines(keepends=True)
        linecache.cache[path] = len(data), None, lines, path
    get_code = SourceFileLoader.get_code
    open_code = io.open_code

    def get_patched_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        data = files.overlay.get(os.path.realpath(loader.path))
        if data is None:
            return get_code(loader, name)
        # Compiled here, so that no cached bytecode is read or written for it.
        return compile(data, loader.path, "exec", dont_inherit=True)

    def open_patched_code(path: str) -> IO[bytes]:
        """runpy reads a spawned worker's script through this."""
        data = files.overlay.get(os.path.realpath(path))
        return open_code(path) if data is None else io.BytesIO(data)

    SourceFileLoader.get_code = get_patched_code  # type: ignore[method-assign,assignment]
    io.open_code = open_patched_code
    if os.path.realpath(sys.argv[0]) in files.overlay:
        _restart()


def _restart() -> None:
    """The interpreter reads its script past every hook, so a module is run in its place."""
    command = [
        sys.executable,
        *sys.orig_argv[1 : -len(sys.argv)],
        "-m",
        "gradsan.trials.inside.edited_script",
        *sys.argv,
    ]
    if os.name == "posix":
        os.execv(sys.executable, command)
    import subprocess

    os._exit(subprocess.call(command))

"""What every trial has in common: how its program is set up, and what is read after it."""

import errno
import os
import sys
from pathlib import Path

from gradsan.launch import supervisor
from gradsan.launch.config import Config
from gradsan.trials.sandbox.containment import Containment, Folder, Program

_REPEATABLE = {"PYTHONHASHSEED": "0"}
_TAIL_BYTES = 16_384


def program_for(
    command: list[str], folder: Folder, containment: Containment, config: Config, **settings: object
) -> Program:
    """`settings` are for its Python processes."""
    shadow = None
    if not containment.has_mounts:
        shadow = {"layer": folder.layer, "own_folder": folder.path}
    watched = supervisor.environment(
        folder.shared,
        config,
        shadow=shadow,
        lookups=None if containment.allows_network else folder.lookups,
        startup="gradsan.trials.inside.startup",
        **settings,
    )
    program = Program(command, _REPEATABLE | watched)
    file = input_file()
    if file:
        program.input_file = file
        program.input_offset = os.lseek(0, 0, os.SEEK_CUR)
    return program


def input_file() -> str | None:
    """The file behind standard input. Each trial can read a file anew, but not a pipe."""
    path = os.path.realpath("/dev/stdin")
    return path if sys.platform == "linux" and os.path.isfile(path) else None


def without_overlay(containment: Containment, error: str) -> Containment | None:
    """Without privileges, an overlay cannot take a change in a folder of another owner or group.

    If that is the error which a trial ended with, gives the containment to try it again with.
    """
    if containment.has_mounts and containment.has_filter and os.strerror(errno.EOVERFLOW) in error:
        return Containment(has_filter=True, allows_network=containment.allows_network)
    return None


def failed_lookups(folder: Folder) -> list[str]:
    notes = Path(folder.lookups)
    return list(dict.fromkeys(notes.read_text("utf-8").split())) if notes.exists() else []


def last_lines(folder: Folder) -> list[str]:
    output = Path(folder.output)
    with output.open("rb") as file:
        file.seek(max(output.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace").strip().split("\n")

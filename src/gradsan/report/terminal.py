"""Writing lines to a stream, in colour if it is a terminal."""

import importlib.util
import sys
from contextlib import suppress
from typing import TextIO

from gradsan.report.text import DIFF_STYLES, Line, plain, printable


def show(lines: list[Line], stream: TextIO | None = None) -> None:
    stream = stream or sys.stderr
    # A closed pipe or a full disk must not cost the exit status or the JSON report.
    with suppress(OSError):
        if stream.isatty() and importlib.util.find_spec("rich"):
            _show_in_colour(lines, stream)
        else:
            encoding = stream.encoding or "utf-8"
            text = plain(lines).encode(encoding, "backslashreplace").decode(encoding)
            print(text, file=stream, flush=True)


def _show_in_colour(lines: list[Line], stream: TextIO) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    for line in lines:
        pieces = [(printable(piece), style) for piece, style in line]
        console.print(Text.assemble(*pieces))


def status(line: str) -> None:
    """A line that the next one replaces; nothing unless a person is watching."""
    if sys.stderr.isatty():
        print(f"\r{line:24}\r", end="", file=sys.stderr, flush=True)


def show_diff(preamble: str, diff: bytes, stream: TextIO) -> None:
    """Into a file or a pipe the diff goes byte for byte, so that it applies."""
    lines: list[Line] = [[(row, "bold")] for row in preamble.splitlines()]
    if stream.isatty():
        rows = diff.decode(errors="replace").replace("\r\n", "\n").rstrip("\n").split("\n")
        show(lines + [[(row, DIFF_STYLES.get(row[:1], ""))] for row in rows], stream)
    else:
        show(lines, stream)
        stream.buffer.write(diff)
        stream.flush()

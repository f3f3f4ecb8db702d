"""Writing lines to a stream, in colour if it is a terminal."""

import importlib.util
import sys
from contextlib import suppress
from typing import TextIO

from gradsan.report.text import DIFF_STYLES, Line, plain, printable


def show(lines: list[Line], stream: TextIO | None = None) -> None:
    stream = stream or sys.stderr
    with suppress(
        OSError
    ):  # a closed pipe or a full disk must not cost the exit status or the JSON
        if stream.isatty() and importlib.util.find_spec("rich"):
            from rich.console import Console
            from rich.text import Text

            console = Console(file=stream, soft_wrap=True)
            for line in lines:
                console.print(Text.assemble(*((printable(piece), style) for piece, style in line)))
        else:
            encoding = stream.encoding or "utf-8"
            print(
                plain(lines).encode(encoding, "backslashreplace").decode(encoding),
                file=stream,
                flush=True,
            )


def status(line: str) -> None:
    """A line that the next one replaces; nothing unless a person is watching."""
    if sys.stderr.isatty():
        print(f"\r{line:24}\r", end="", file=sys.stderr, flush=True)


def show_diff(preamble: str, diff: bytes, stream: TextIO) -> None:
    """Byte for byte into a file or a pipe, so that it applies."""
    lines: list[Line] = [[(row, "bold")] for row in preamble.splitlines()]
    if stream.isatty():
        rows = diff.decode(errors="replace").replace("\r\n", "\n").rstrip("\n").split("\n")
        show(lines + [[(row, DIFF_STYLES.get(row[:1], ""))] for row in rows], stream)
    else:
        show(lines, stream)
        stream.buffer.write(diff)
        stream.flush()

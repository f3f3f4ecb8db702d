"""The user's files with edits applied in memory: as a diff, and written back."""

import difflib
import io
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gradsan.fix.rewrite.patches import apply
from gradsan.model.errors import UsageError
from gradsan.model.finding import Patch
from gradsan.model.site import short_path
from gradsan.report import storage
from gradsan.source import files


@dataclass(frozen=True)
class Workspace:
    """Both by real path."""

    original: dict[str, bytes] = field(default_factory=dict)
    edited: dict[str, bytes] = field(default_factory=dict)

    def with_patch(self, patch: Patch) -> "Workspace":
        original, edited = dict(self.original), dict(self.edited)
        for file, digest in patch.digests.items():
            path = os.path.realpath(file)
            if path not in original:
                original[path] = edited[path] = _read(path)
            text, encoding = files.decode(edited[path])
            if files.digest(text) != digest:
                raise _changed(path)
            edited[path] = apply(text, [edit for edit in patch.edits if edit.file == file]).encode(
                encoding
            )
        return Workspace(original, edited)

    def original_line(self, file: str, line: int) -> int:
        """Where a line of the edited text was before. A new line counts as the one above it."""
        if (path := os.path.realpath(file)) not in self.edited:
            return line
        old, new = (
            [row.strip() for row in texts[path].splitlines()]
            for texts in (self.original, self.edited)
        )
        for _, i, j, k, m in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            if k < line <= m:
                return min(i + line - k, j)
        return line

    @property
    def root(self) -> str:
        """The folder from which the diff applies."""
        return os.path.commonpath([os.path.realpath(os.getcwd()), *self.edited])

    def diff(self) -> bytes:
        rows: list[bytes] = []
        for path, data in sorted(self.edited.items()):
            name = os.fsencode(Path(path).relative_to(self.root).as_posix())
            name += b"\t" * (b" " in name)  # as git marks the end of such a name
            old, new = io.BytesIO(self.original[path]).readlines(), io.BytesIO(data).readlines()
            rows += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        return b"".join(
            row if row.endswith(b"\n") else row + b"\n\\ No newline at end of file\n"
            for row in rows
        )

    def write(self) -> None:
        """All files or none."""
        with _uninterrupted(), ExitStack() as cleanup:
            try:
                new = {
                    path: _stage(cleanup, path, data, "new") for path, data in self.edited.items()
                }
                old = {
                    path: _stage(cleanup, path, data, "old") for path, data in self.original.items()
                }
                for path, data in self.original.items():
                    if _read(path) != data:
                        raise _changed(path)
                with ExitStack() as undo:
                    for path, staged in new.items():
                        undo.callback(_restore, old[path], path, self.original[path])
                        storage.put(staged, path)
                    undo.pop_all()
            except OSError as error:
                raise UsageError(
                    f"cannot write the fix ({error.strerror}), so no file was changed"
                ) from None


def _stage(cleanup: ExitStack, path: str, data: bytes, label: str) -> str:
    if not os.access(path, os.W_OK):
        raise UsageError(f"{short_path(path)} is read-only or gone, so no file was changed")
    staged = storage.stage(path, data, label)
    cleanup.callback(Path(staged).unlink, missing_ok=True)
    return staged


def _restore(staged: str, path: str, original: bytes) -> None:
    if Path(path).read_bytes() != original:
        storage.put(staged, path)


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {short_path(path)}: {error.strerror}") from None


def _changed(path: str) -> UsageError:
    return UsageError(
        f"{short_path(path)} has changed since it was read, so no file was changed; run this again"
    )


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Signals wait until the end."""
    waiting: list[int] = []
    numbers = [
        getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
    ]
    previous = {
        number: signal.signal(number, lambda number, _: waiting.append(number))
        for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        with suppress(IndexError):
            signal.raise_signal(waiting[0])

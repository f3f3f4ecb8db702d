"""The user's files with edits applied in memory: as a diff, and written back."""

import difflib
import io
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    """The contents of the edited files before and after, by real path."""

    original: dict[str, bytes] = field(default_factory=dict)
    edited: dict[str, bytes] = field(default_factory=dict)

    def with_patch(self, patch: Patch) -> "Workspace":
        original = dict(self.original)
        edited = dict(self.edited)
        for file, digest in patch.digests.items():
            path = os.path.realpath(file)
            if path not in original:
                original[path] = edited[path] = _read(path)
            text, encoding = files.decode(edited[path])
            if files.digest(text) != digest:
                raise _changed(path)
            edits = [edit for edit in patch.edits if edit.file == file]
            edited[path] = apply(text, edits).encode(encoding)
        return Workspace(original, edited)

    def original_line(self, file: str, line: int) -> int:
        """Where a line of the edited text was before. A new line counts as the one above it."""
        path = os.path.realpath(file)
        if path not in self.edited:
            return line
        old = [row.strip() for row in self.original[path].splitlines()]
        new = [row.strip() for row in self.edited[path].splitlines()]
        matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
        for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
            if new_start < line <= new_end:
                return min(old_start + line - new_start, old_end)
        return line

    @property
    def root(self) -> str:
        """The folder from which the diff applies."""
        return os.path.commonpath([os.path.realpath(os.getcwd()), *self.edited])

    def diff(self) -> bytes:
        rows: list[bytes] = []
        for path, data in sorted(self.edited.items()):
            name = os.fsencode(Path(path).relative_to(self.root).as_posix())
            if b" " in name:
                name += b"\t"  # as git marks the end of such a name
            old = io.BytesIO(self.original[path]).readlines()
            new = io.BytesIO(data).readlines()
            for row in difflib.diff_bytes(
                difflib.unified_diff, old, new, b"a/" + name, b"b/" + name
            ):
                rows.append(row)
                if not row.endswith(b"\n"):
                    rows.append(b"\n\\ No newline at end of file\n")
        return b"".join(rows)

    def write(self) -> None:
        """Writes all files or none."""
        with _uninterrupted(), ExitStack() as cleanup:
            try:
                self._replace_files(cleanup)
            except OSError as error:
                message = f"cannot write the fix ({error.strerror}), so no file was changed"
                raise UsageError(message) from None

    def _replace_files(self, cleanup: ExitStack) -> None:
        new = _stage(cleanup, self.edited, "new")
        old = _stage(cleanup, self.original, "old")
        for path, data in self.original.items():
            if _read(path) != data:
                raise _changed(path)
        with ExitStack() as undo:
            for path, staged in new.items():
                undo.callback(_restore, old[path], path, self.original[path])
                storage.put(staged, path)
            undo.pop_all()


def _stage(cleanup: ExitStack, contents: dict[str, bytes], label: str) -> dict[str, str]:
    """Writes each file's contents beside it, and gives the names of those copies."""
    staged = {}
    for path, data in contents.items():
        if not os.access(path, os.W_OK):
            raise UsageError(f"{short_path(path)} is read-only or gone, so no file was changed")
        staged[path] = storage.stage(path, data, label)
        cleanup.callback(Path(staged[path]).unlink, missing_ok=True)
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
    """Holds back the signals that end a program, and raises the first of them afterwards."""
    waiting: list[int] = []
    previous = {}
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            number = getattr(signal, name)
            previous[number] = signal.signal(number, lambda received, _: waiting.append(received))
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if waiting:
            signal.raise_signal(waiting[0])

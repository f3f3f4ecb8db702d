"""Reports on disk."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress

from gradsan.model.codec import decode, encode
from gradsan.model.errors import UsageError
from gradsan.model.finding import SCHEMA, Report

LARGEST_REPORT = 64 * 2**20


def to_json(report: Report) -> str:
    return json.dumps({"schema": report.schema, **encode(report)}, indent=1) + "\n"


def load_json(path: str, largest: int, what: str) -> object:
    try:
        with open(path, "rb") as file:
            data = file.read(largest + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > largest:
        raise UsageError(f"{path} is larger than any gradsan {what} ({largest // 2**20} MiB)")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not complete JSON: {error}") from None


def load_report(path: str) -> Report:
    value = load_json(path, LARGEST_REPORT, "report")
    if (
        not isinstance(value, dict)
        or type(value.get("schema")) is not int
        or "findings" not in value
    ):
        raise UsageError(
            f"{path} is not a gradsan report: it needs the keys 'schema' and 'findings'"
        )
    if value["schema"] > SCHEMA:
        raise UsageError(
            f"{path} has schema {value['schema']}, and this gradsan reads up to {SCHEMA}:"
            " upgrade gradsan"
        )
    try:
        return decode(Report, value)
    except ValueError as error:
        raise UsageError(f"{path} is not a valid gradsan report: {error}") from None


def is_stream(path: str) -> bool:
    """Whether a path is a device or pipe, such as /dev/stdout, which cannot be replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def is_same_file(first: str, second: str) -> bool:
    """A stream is never the same file, since what is written to it replaces nothing."""
    if is_stream(first):
        return False
    try:
        return os.path.samefile(first, second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def check_writable(path: str, protected: Iterable[str] = ()) -> None:
    if path.lower().endswith(".py") or any(is_same_file(path, other) for other in protected):
        raise UsageError(f"will not write a report over {path}, which is a program or an input")
    if os.path.isdir(path or "."):
        raise UsageError(f"cannot write {path}: it is a directory")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise UsageError(f"cannot write {path}: Permission denied")
    try:
        if not is_stream(path):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def stage(path: str, data: bytes, label: str = "tmp") -> str:
    """Writes the data beside the path, with its mode, ready to be renamed onto it."""
    staged = f"{path}.{os.getpid()}.gradsan-{label}"
    try:
        with open(staged, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(path):
            if hasattr(os, "chown"):
                with suppress(OSError):
                    status = os.stat(path)
                    os.chown(staged, status.st_uid, status.st_gid)
            shutil.copymode(path, staged)
    except BaseException:
        with suppress(OSError):
            os.unlink(staged)
        raise
    return staged


def has_other_names(path: str) -> bool:
    return os.path.exists(path) and os.stat(path).st_nlink > 1


def put(staged: str, path: str) -> None:
    """Gives the path the staged contents."""
    if not has_other_names(path):
        os.replace(staged, path)
        return
    # Renaming would part the file from its hard links, so it is overwritten. It is not emptied
    # first, so that it keeps its blocks in case the disk is full.
    with open(staged, "rb") as source, open(path, "r+b") as target:
        shutil.copyfileobj(source, target)
        target.truncate()
    os.unlink(staged)


def write_whole(path: str, text: str) -> None:
    """The file has its old content or the new, never a part."""
    data = text.encode(errors="backslashreplace")
    if is_stream(path):
        with open(path, "wb") as file:
            file.write(data)
    else:
        real = os.path.realpath(path)
        os.replace(stage(real, data), real)

"""Redirects the libraries that open files from C, C++ or Rust, past Python's own functions."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from gradsan.imports import after_import
from gradsan.trials.inside.shadow import Shadow

_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def install(shadow: Shadow) -> None:
    def to_overwrite(path: str) -> str:
        return shadow.to_write(path, keep=False)

    def in_torch(torch: ModuleType) -> None:
        _redirect(torch.serialization, "_open_zipfile_writer_file", 0, "name", to_overwrite)
        _redirect(torch.UntypedStorage, "from_file", 0, "filename", shadow.to_read)
        _redirect(torch.jit.ScriptModule, "save", 1, "f", to_overwrite)
        _redirect(torch.jit, "load", 0, "f", shadow.to_read)

    def in_safetensors(safetensors: ModuleType) -> None:
        # It renames a new file onto the old one.
        _redirect(safetensors, "serialize_file", 1, "filename", shadow.to_link)
        _redirect(safetensors, "safe_open", 0, "filename", shadow.to_read)

    def in_sqlite(sqlite: ModuleType) -> None:
        _redirect(sqlite, "connect", 0, "database", lambda name: _database(shadow, name))

    def keep_cache_folder(_: ModuleType) -> None:
        """In a folder that the program names, a compiler would not find what Python wrote."""
        os.environ[_COMPILER_CACHE] = cache_folder

    cache_folder = os.path.join(shadow.own_folder, "tmp", _COMPILER_CACHE.lower())
    after_import("torch._inductor.codecache", keep_cache_folder)
    after_import("torch", in_torch)
    after_import("safetensors", in_safetensors)
    after_import("sqlite3.dbapi2", in_sqlite)


def _redirect(
    owner: Any, name: str, position: int, keyword: str, locate: Callable[[str], str]
) -> None:
    original = getattr(owner, name)

    def located(value: Any) -> Any:
        return locate(os.fsdecode(value)) if isinstance(value, str | bytes | os.PathLike) else value

    def call(*arguments: Any, **options: Any) -> Any:
        given = list(arguments)
        if position < len(given):
            given[position] = located(given[position])
        if keyword in options:
            options[keyword] = located(options[keyword])
        return original(*given, **options)

    setattr(owner, name, call)


def _database(shadow: Shadow, name: str) -> str:
    address = urlsplit(name) if name.startswith("file:") else None
    path = unquote(address.path) if address else name
    if path in ("", ":memory:") or (address and "mode=memory" in address.query):
        return name
    copy = shadow.to_write(path)
    for suffix in ("-wal", "-journal"):  # they may hold its latest changes
        if not os.path.exists(path + suffix):
            continue
        companion = shadow.to_write(path + suffix)
        if companion != copy + suffix:
            os.replace(companion, copy + suffix)
            os.unlink(path + suffix)
    return f"file:{quote(copy)}?{address.query}" if address else copy

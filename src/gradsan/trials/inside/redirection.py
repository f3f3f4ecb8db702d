"""Sends Python's functions for files to the shadow of each path. This works on every system."""

import errno
import functools
import genericpath
import io
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from gradsan.trials.inside import libraries
from gradsan.trials.inside.rebinding import rebind
from gradsan.trials.inside.shadow import Shadow

_WORKING_DIRECTORY = "GRADSAN_WORKING_DIRECTORY"
_READING = ("stat", "access", "statvfs", "getxattr", "listxattr")
_CHANGING = ("chmod", "chown", "lchown", "utime", "truncate", "setxattr", "removexattr", "chflags")
_MAKING = ("mkdir", "mkfifo", "mknod")
_NAMELESS = getattr(os, "O_TMPFILE", 0)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def install(layer: str, own_folder: str) -> None:
    shadow = Shadow(layer, own_folder)
    files = _Files(shadow)
    replaced: dict[str, Callable[..., Any]] = {"remove": files.unlink, "replace": files.rename}
    for names, locate in [
        (_READING, files.to_read),
        (_CHANGING, files.to_change),
        (_MAKING, files.to_make),
    ]:
        for name in filter(vars(os).__contains__, names):
            replaced[name] = files.redirected(getattr(os, name), locate)
    for name in ("lstat", "readlink"):
        replaced[name] = files.redirected(
            getattr(os, name), lambda path, _: shadow.to_read(path, follow=False)
        )
    for name in (
        "open",
        "listdir",
        "scandir",
        "unlink",
        "rmdir",
        "rename",
        "symlink",
        "link",
        "chdir",
        "getcwd",
    ):
        replaced[name] = getattr(files, name)
    rebind(os, replaced)
    rebind(io, {"open": files.open_file})
    if sys.platform == "win32":
        _close_fast_paths()
    libraries.install(shadow)


def _close_fast_paths() -> None:
    """On Windows, shutil and os.path call the system directly where they can."""
    vars(sys.modules["_winapi"]).pop("CopyFile2", None)
    for name in ("exists", "lexists", "isdir", "isfile", "islink"):
        if hasattr(genericpath, name):
            setattr(os.path, name, getattr(genericpath, name))


def _refuse(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _is_real_folder(path: str) -> bool:
    """A link to a folder does not count."""
    return os.path.isdir(path) and not os.path.islink(path)


class _Files:
    def __init__(self, shadow: Shadow) -> None:
        self.shadow = shadow
        self.real = dict(vars(os))
        self.real_open = io.open
        self.opened: dict[int, str] = {}
        """The path that each descriptor from os.open() was asked for by."""
        physical, seen = json.loads(os.environ.get(_WORKING_DIRECTORY, "[null, null]"))
        if physical == os.getcwd():
            shadow.working_directory = seen

    def path(self, given: Any, folder: int | None = None) -> str:
        path = os.fsdecode(given)
        if folder is not None and folder not in self.opened:
            raise _refuse(errno.EBADF, path)
        if not path:
            raise _refuse(errno.ENOENT, path)
        return os.path.join(
            self.shadow.working_directory if folder is None else self.opened[folder], path
        )

    def folder(self, given: Any) -> str:
        """For the functions that take a folder by its path or by its descriptor."""
        return self.path(".", given) if isinstance(given, int) else self.path(given)

    def to_read(self, path: str, follow: bool) -> str:
        return self.shadow.to_read(path, follow=follow)

    def to_change(self, path: str, follow: bool) -> str:
        return self.shadow.to_write(path, follow=follow)

    def to_make(self, path: str, follow: bool = False) -> str:
        if os.path.lexists(path):
            raise _refuse(errno.EEXIST, path)
        return self.shadow.to_link(path)

    def redirected(
        self, function: Callable[..., Any], locate: Callable[[str, bool], str]
    ) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(
            path: Any = None, *arguments: Any, dir_fd: int | None = None, **options: Any
        ) -> Any:
            if isinstance(path, int) or path == "":
                return function(path, *arguments, **options)
            whole = self.path("." if path is None else path, dir_fd)
            target = locate(whole, options.get("follow_symlinks", True))
            return function(
                os.fsencode(target) if isinstance(path, bytes) else target, *arguments, **options
            )

        return call

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        path = self.path(path, dir_fd)
        follow = not flags & getattr(os, "O_NOFOLLOW", 0)
        is_nameless = _NAMELESS and flags & _NAMELESS == _NAMELESS
        if is_nameless and os.path.normpath(path) == "/dev/shm":
            target = path  # it has to be in memory, and leaves no entry
        elif flags & os.O_EXCL and flags & os.O_CREAT:
            target = self.to_make(path)
        elif flags & _WRITE_FLAGS:
            target = self.shadow.to_write(path, keep=not flags & os.O_TRUNC, follow=follow)
        else:
            target = self.shadow.to_read(path, follow=follow)
        descriptor: int = self.real["open"](target, flags, mode)
        self.opened[descriptor] = path
        return descriptor

    def open_file(self, file: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(file, int) and len(arguments) < 7 and options.get("opener") is None:
            options["opener"] = lambda path, flags: self.open(path, flags, 0o666)
        return self.real_open(file, *arguments, **options)

    def listdir(self, path: Any = None) -> list[Any]:
        names = self.shadow.names_in(self.folder("." if path is None else path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = ".") -> "_Listing":
        if isinstance(path, int):
            return _Listing(self.folder(path), "")
        return _Listing(path, os.fspath(path))

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        path = self.path(path, dir_fd)
        if _is_real_folder(path):
            raise _refuse(errno.EISDIR, path)
        self.real["unlink"](self.shadow.to_link(path))

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        path = self.path(path, dir_fd)
        if os.listdir(path):
            raise _refuse(errno.ENOTEMPTY, path)
        entry = self.shadow.to_link(path)
        try:
            self.real["rmdir"](entry)
        except NotADirectoryError:  # a stand-in
            self.real["unlink"](entry)

    def rename(
        self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
    ) -> None:
        source = self.path(src, src_dir_fd)
        target = self.path(dst, dst_dir_fd)
        os.lstat(source)  # raises if it is missing
        if _is_real_folder(target) and not os.path.samefile(source, target):
            if not os.path.isdir(source):
                raise _refuse(errno.EISDIR, target)
            self.rmdir(target)
        self.real["replace"](self.shadow.to_link(source), self.shadow.to_link(target))

    def symlink(
        self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None
    ) -> None:
        self.real["symlink"](src, self.to_make(self.path(dst, dir_fd)), target_is_directory)

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: int | None = None,
        dst_dir_fd: int | None = None,
        **_: Any,
    ) -> None:
        self.real["link"](
            self.shadow.to_write(self.path(src, src_dir_fd)),
            self.to_make(self.path(dst, dst_dir_fd)),
        )

    def chdir(self, path: Any) -> None:
        seen = os.path.realpath(self.folder(path))
        os.listdir(seen)  # raises unless it is a folder
        try:
            self.real["chdir"](seen)  # so that C code still finds the files that were there before
        except OSError:
            self.real["chdir"](self.shadow.to_read(seen))
        self.shadow.working_directory = seen
        os.environ[_WORKING_DIRECTORY] = json.dumps([self.real["getcwd"](), seen])

    def getcwd(self) -> str:
        return self.shadow.working_directory


class _Entry(os.PathLike[Any]):
    """As os.DirEntry, which cannot be made from Python."""

    def __init__(self, folder: Any, prefix: Any, name: Any) -> None:
        self.name = name
        self.path = os.path.join(prefix, name)
        self._whole = os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())


class _Listing(Iterator[_Entry], AbstractContextManager["_Listing"]):
    def __init__(self, folder: Any, prefix: Any) -> None:
        self._entries = iter([_Entry(folder, prefix, name) for name in os.listdir(folder)])

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __exit__(self, *error: object) -> None:
        self.close()

"""Copy-on-write for paths, kept on disk so that all processes of a trial share it.

A real file that is to be changed gets a copy in the layer. A real folder gets an empty copy,
through which its entries show until they are claimed. Claiming one puts a small stand-in file with
its real path into the copy. Removing or renaming the entry then touches only its stand-in.
"""

import errno
import hashlib
import os
import stat
from contextlib import suppress
from io import FileIO

# Taken before they are redirected.
from os import chmod, getcwd, link, listdir, lstat, mkdir, readlink, unlink, utime
from os import stat as followed_stat
from shutil import copyfileobj

_STAND_IN = b"\0gradsan stands in for\0"
_LONGEST_PATH = 4096
_MOST_LINKS = 40
_DEVICES = ("/dev/", "/proc/", "/sys/")
_ORIGIN = ".origin"
"""The suffix of a file beside the copy of a folder, which holds the real path."""
_CLAIMS = ".claims"
"""The suffix of a folder beside the copy of a folder, with a mark for each claimed name."""


def _is_device(path: str) -> bool:
    return path.startswith(_DEVICES) and not path.startswith("/dev/shm")


def _mode(path: str) -> int:
    """0 if there is no such entry."""
    try:
        return lstat(path).st_mode
    except OSError:
        return 0


class Shadow:
    def __init__(self, layer: str, own_folder: str) -> None:
        """Everything in `own_folder`, which holds `layer`, belongs to the trial already."""
        self.layer = layer
        self.own_folder = os.path.join(own_folder, "")
        self.working_directory = getcwd()

    def to_read(self, path: str, *, follow: bool = True) -> str:
        return self._walk(path, follow=follow)[-1]

    def to_write(self, path: str, *, keep: bool = True, follow: bool = True) -> str:
        """Where the contents may be changed. They are copied there if they are to be kept."""
        *above, entry = self._walk(path, follow=follow)
        if _mode(entry):
            return self._own(entry, keep=keep)
        return self._entry(above[-1], os.path.basename(entry))

    def to_link(self, path: str) -> str:
        """Where the entry may be made, removed or renamed."""
        folder, name = os.path.split(path.rstrip(os.sep) or path)
        if name in ("", ".", ".."):
            return self.to_write(path)
        return self._entry(self.to_read(folder), name)

    def _entry(self, folder: str, name: str) -> str:
        if not stat.S_ISDIR(followed_stat(folder).st_mode):
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), folder)
        copy = self._own(folder)
        entry = os.path.join(copy, name)
        shown = self._inside(copy, name)
        if shown != entry:
            with suppress(FileExistsError):  # another process was first
                if _mode(shown):
                    self._write_new(entry, _STAND_IN + os.fsencode(shown))
            FileIO(os.path.join(copy + _CLAIMS, name), "w").close()
        return entry

    def names_in(self, path: str) -> list[str]:
        folder = self.to_read(path)
        names = listdir(folder)
        origin = self._origin(folder)
        if origin:
            claimed = {*names, *listdir(folder + _CLAIMS)}
            names += [name for name in listdir(origin) if name not in claimed]
        return names

    def _origin(self, folder: str) -> str | None:
        if os.path.dirname(folder) != self.layer or not _mode(folder + _ORIGIN):
            return None
        with FileIO(folder + _ORIGIN) as file:
            return os.fsdecode(file.readall())

    def _inside(self, folder: str, name: str) -> str:
        origin = self._origin(folder)
        if origin and not _mode(os.path.join(folder + _CLAIMS, name)):
            return os.path.join(origin, name)
        return os.path.join(folder, name)

    def _write_new(self, path: str, data: bytes) -> None:
        """Makes the file in one step, so that no other process sees a part of it."""
        staged = os.path.join(self.layer, os.urandom(16).hex())
        with FileIO(staged, "w") as file:
            file.write(data)
        try:
            link(staged, path)
        finally:
            unlink(staged)

    def _walk(self, path: str, *, follow: bool) -> list[str]:
        """Where each folder on the way is now, and lastly the entry itself."""
        drive, rest = os.path.splitdrive(os.path.join(self.working_directory, path))
        if _is_device(rest):
            return [os.path.dirname(rest), rest]
        pending = rest.replace(os.altsep or os.sep, os.sep).split(os.sep)[::-1]
        trail = [self._current(drive + os.sep)]
        links = 0
        while pending:
            name = pending.pop()
            if name in ("", "."):
                continue
            if name == "..":
                if len(trail) > 1:
                    trail.pop()
                continue
            here = self._current(self._inside(trail[-1], name))
            is_followed = stat.S_ISLNK(_mode(here)) and (pending or follow)
            if not is_followed:
                trail.append(here)
                continue
            links += 1
            if links > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            drive, target = os.path.splitdrive(readlink(here))
            if target.startswith(os.sep):
                trail = [self._current(drive + os.sep)]
            pending += target.split(os.sep)[::-1]
        return trail

    def _is_own(self, path: str) -> bool:
        return os.path.join(path, "").startswith(self.own_folder)

    def _copy_of(self, real: str) -> str:
        return os.path.join(self.layer, hashlib.sha256(os.fsencode(real)).hexdigest()[:32])

    def _current(self, path: str) -> str:
        """Where the entry's contents are now: in its copy if it has one."""
        if self._is_own(path):
            path = _behind_stand_in(path)
        if self._is_own(path):
            return path
        copy = self._copy_of(path)
        return copy if _mode(copy) else path

    def _own(self, path: str, *, keep: bool = True) -> str:
        """Copies a real file or folder into the layer, and returns where it may be changed."""
        if self._is_own(path) or _is_device(path):
            return path
        mode = _mode(path)
        if stat.S_ISLNK(mode):
            raise OSError(errno.ENOTSUP, "a trial cannot change a link itself", path)
        if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
            return path
        copy = self._copy_of(path)
        if stat.S_ISDIR(mode):
            self._copy_folder(path, copy)
        else:
            _copy_file(path, copy, keep=keep)
        return copy

    def _copy_folder(self, path: str, copy: str) -> None:
        """Another process may be doing the same."""
        with suppress(FileExistsError):
            mkdir(copy + _CLAIMS)
        with suppress(FileExistsError):
            self._write_new(copy + _ORIGIN, os.fsencode(path))
        with suppress(FileExistsError):
            mkdir(copy)


def _behind_stand_in(path: str) -> str:
    """The real path that a stand-in holds. Any other path is returned as it is."""
    if stat.S_ISREG(_mode(path)) and lstat(path).st_size < _LONGEST_PATH:
        with suppress(PermissionError), FileIO(path) as file:
            data = file.readall()
            if data.startswith(_STAND_IN):
                return os.fsdecode(data.removeprefix(_STAND_IN))
    return path


def _copy_file(path: str, copy: str, *, keep: bool) -> None:
    staged = f"{copy}.{os.urandom(8).hex()}"
    status = lstat(path)
    with FileIO(staged, "w") as file:
        if keep:
            with FileIO(path) as original:
                copyfileobj(original, file)
    chmod(staged, stat.S_IMODE(status.st_mode))
    utime(staged, ns=(status.st_atime_ns, status.st_mtime_ns))
    with suppress(FileExistsError):  # another process was first
        link(staged, copy)
    unlink(staged)

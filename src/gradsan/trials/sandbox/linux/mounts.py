"""A private view of the file system, with an overlay on every mount.

It holds for C code and for child processes of any language. Containers and some distributions
forbid it.
"""

import errno
import os
import socket
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from gradsan.trials.sandbox.containment import Folder
from gradsan.trials.sandbox.linux import libc, namespaces

_READ_ONLY = 1
_REMOUNT = 32
_BIND = 4096
_RECURSIVE = 16384
_PRIVATE = 1 << 18
_LOCKED_FLAGS = 2 | 4 | 8
"""nosuid, nodev and noexec, which a remount has to repeat."""
_KERNELS_OWN = ("/proc", "/sys", "/dev")


def _mount(
    source: str | Path, target: str | Path, flags: int, kind: str = "", options: str = ""
) -> None:
    libc.call(
        "mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode()
    )


class View:
    """Only what a trial writes into its shared folder is real."""

    def __init__(self, folder: Folder, *, is_privileged: bool) -> None:
        self._layer = Path(folder.layer)
        self._shared = Path(folder.shared)
        self.root = self._layer / "root"
        self._here = Path.cwd()
        self._mount_points = {
            Path(partition.mountpoint) for partition in psutil.disk_partitions(all=True)
        }
        self._options = "redirect_dir=on" if is_privileged else "userxattr"
        self._numbers = count()

    def build(self) -> None:
        """The mounts exist only for this thread and those that it starts."""
        libc.call("unshare", namespaces.NEW_MOUNTS)
        _mount("", "/", _RECURSIVE | _PRIVATE)
        self.root.mkdir()
        self._mirror(Path("/"))
        is_read_only = os.statvfs(self._inside(self._here)).f_flag & _READ_ONLY
        if is_read_only and os.access(self._here, os.W_OK):
            raise OSError(errno.EROFS, "the working directory takes no overlay")
        self._cover_memory(Path("/dev/shm"))
        self._cover_queues(Path("/dev/mqueue"))
        self._inside(self._shared).mkdir(parents=True, exist_ok=True)
        _mount(self._shared, self._inside(self._shared), _BIND)

    def enter(self) -> None:
        """For this thread and all that it starts."""
        libc.call("unshare", namespaces.NEW_ROOT)
        os.chroot(self.root)
        os.chdir(self._here)

    def reveal_socket(self, path: str) -> None:
        """Under an overlay, a Unix socket has no server behind it."""
        target = self._inside(Path(path))
        with suppress(OSError):
            if not target.samefile(path):
                _mount(path, target, _BIND)

    def add_own_host_name(self) -> None:
        """torchrun looks it up, and a trial cannot ask a name server."""
        hosts = Path("/etc/hosts").resolve()
        copy = self._layer / "hosts"
        with suppress(OSError):
            copy.write_bytes(
                hosts.read_bytes() + os.fsencode(f"\n127.0.0.1 {socket.gethostname()}\n")
            )
            _mount(copy, self._inside(hosts), _BIND)

    def _inside(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def _mirror(self, path: Path) -> None:
        if str(path) in _KERNELS_OWN:
            _mount(path, self._inside(path), _BIND | _RECURSIVE)
            if path.name == "proc":
                # A thread sets its name in /proc, so only the machine's settings are locked.
                self._show_read_only(path / "sys")
            else:
                self._make_read_only(path)  # a device can be written to all the same
            return
        below = {point for point in self._mount_points if path in point.parents}
        try:
            self._overlay(path, self._layer)
        except OSError:
            # Without privileges, a folder with mounts in it takes no overlay, but its entries do.
            if below:
                self._mirror_entries(path)
            else:
                self._show_read_only(path)
            return
        for point in below:
            if below.isdisjoint(point.parents) and os.path.exists(point):
                self._mirror(point)

    def _overlay(self, path: Path, store: Path) -> None:
        number = next(self._numbers)
        upper = store / f"upper{number}"
        work = store / f"work{number}"
        upper.mkdir(parents=True)
        if path in self._here.parents:
            # Folders of other users on the way to the working directory cannot be copied up.
            (upper / self._here.relative_to(path)).mkdir(parents=True)
        work.mkdir()
        # By descriptor, so that no character of a path can be taken for part of the options.
        names = [
            f"/proc/self/fd/{os.open(folder, os.O_PATH | os.O_DIRECTORY)}"
            for folder in (path, upper, work)
        ]
        options = "lowerdir={},upperdir={},workdir={},volatile,".format(*names) + self._options
        _mount("overlay", self._inside(path), 0, "overlay", options)

    def _cover_memory(self, path: Path) -> None:
        """Keeps new files in memory: NCCL pins their pages, which the kernel refuses on a disk."""
        if not path.is_dir():
            return
        store = self._layer / "memory"
        store.mkdir()
        _mount("tmpfs", store, 0, "tmpfs")
        try:
            self._overlay(path.resolve(), store)
        except OSError:
            _mount("tmpfs", self._inside(path.resolve()), 0, "tmpfs")

    def _cover_queues(self, path: Path) -> None:
        if path in self._mount_points:
            _mount("tmpfs", self._inside(path), 0, "tmpfs")

    def _mirror_entries(self, folder: Path) -> None:
        if not os.access(folder, os.R_OK | os.X_OK):
            return
        for entry in folder.iterdir():
            target = self._inside(entry)
            if os.path.islink(entry):
                if not target.is_symlink():
                    target.symlink_to(entry.readlink())
            elif os.path.isdir(entry):
                target.mkdir(exist_ok=True)
                self._mirror(entry)
            elif os.path.exists(entry):
                target.touch()
                self._mirror(entry)

    def _show_read_only(self, path: Path) -> None:
        try:
            if path.is_socket() or path.is_fifo():  # a read-only mount would let data through
                return
            _mount(path, self._inside(path), _BIND)
        except OSError:
            return  # it stays out of view
        self._make_read_only(path)

    def _make_read_only(self, path: Path) -> None:
        locked = os.statvfs(path).f_flag & _LOCKED_FLAGS
        _mount("", self._inside(path), _REMOUNT | _BIND | _READ_ONLY | locked)

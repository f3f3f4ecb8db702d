"""What the launcher and the supervisor of a trial tell each other."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Containment:
    """The means by which the operating system holds a trial."""

    has_mounts: bool = False
    """A private view of the file system. Without one, Python's file functions are redirected."""
    has_own_network: bool = False
    has_filter: bool = False
    """Each system call that could reach out of the trial waits for the supervisor's verdict."""
    allows_network: bool = False

    @property
    def gaps(self) -> list[str]:
        """What a trial could do that nothing would stop."""
        gaps = []
        if not (self.has_mounts or self.has_filter):
            gaps.append("change your files")
        if not (self.allows_network or self.has_own_network or self.has_filter):
            gaps.append("send data to servers")
        return gaps


@dataclass(frozen=True)
class Folder:
    """All that belongs to one trial. It is removed when the trial ends."""

    path: str

    @property
    def layer(self) -> str:
        """It takes the trial's changes to files."""
        return os.path.join(self.path, "layer")

    @property
    def shared(self) -> str:
        """The trial and the launcher talk through it."""
        return os.path.join(self.path, "shared")

    @property
    def temporary(self) -> str:
        return os.path.join(self.path, "tmp")

    @property
    def output(self) -> str:
        """The program's standard error."""
        return os.path.join(self.shared, "output")

    @property
    def lookups(self) -> str:
        """The hosts that Python could not look up, one to a line."""
        return os.path.join(self.shared, "lookups")

    @property
    def outcome(self) -> str:
        return os.path.join(self.path, "outcome.json")

    def remove(self) -> None:
        """Avoids TemporaryDirectory, which changes the mode of a link's target before 3.11.8."""
        for above, folders, _ in os.walk(self.path):
            for name in folders:
                folder = os.path.join(above, name)
                if not os.path.islink(folder):
                    with suppress(OSError):
                        os.chmod(folder, 0o700)  # an overlay leaves some without permissions
        shutil.rmtree(self.path, ignore_errors=True)


@dataclass
class Program:
    command: list[str]
    environment: dict[str, str]
    input_file: str = os.devnull
    input_offset: int = 0
    folder: str | None = None
    """Its working directory, if that is not the launcher's."""
    keeps_stdout: bool = False
    """Whether that goes to `Folder.output` too."""


@dataclass
class Outcome:
    status: int | None = None
    """None if the program was stopped."""
    error: str | None = None
    """Why it could not be started."""
    refused_addresses: list[str] = field(default_factory=list)
    refused_paths: list[str] = field(default_factory=list)

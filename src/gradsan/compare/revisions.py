"""Another revision of the project, in a temporary folder. The working tree and git's index stay as they are."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradsan.compare.command_lines import CommandLine
from gradsan.model.errors import UsageError


@contextmanager
def checked_out(revision: str, line: CommandLine) -> Iterator[CommandLine]:
    """Gives the same command for that revision. Files that git does not track, such as data, are shared with it."""
    root = Path(
        _git("rev-parse", "--show-toplevel", failure="--against needs a git repository").strip()
    ).resolve()
    unknown = f"git knows no revision {revision!r}"
    commit = _git(
        "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}", failure=unknown
    ).strip()
    with tempfile.TemporaryDirectory(prefix="gradsan-") as temporary:
        copy = Path(temporary, root.name).resolve()
        _export(commit, root, copy)
        _link_untracked(root, copy)
        folder = copy / Path.cwd().resolve().relative_to(root)
        if not folder.is_dir():
            raise UsageError(
                f"{revision} does not have the folder {Path.cwd().resolve().relative_to(root)}"
            )
        words = [_moved(word, root, copy) for word in line.words]
        variables = {name: _moved(value, root, copy) for name, value in line.variables.items()}
        yield CommandLine(
            f"{line.label} (at {revision})", words, variables, str(folder), {str(root): str(copy)}
        )


def _export(commit: str, root: Path, copy: Path) -> None:
    copy.mkdir()
    index = {"GIT_INDEX_FILE": f"{copy}.index"}
    _git("-C", str(root), "read-tree", commit, variables=index)
    _git(
        "-C", str(root), "checkout-index", "--all", f"--prefix={copy.as_posix()}/", variables=index
    )


def _link_untracked(root: Path, copy: Path) -> None:
    untracked = _git("-C", str(root), "ls-files", "--others", "--directory", "-z").split("\0")
    staged = _git("-C", str(root), "ls-files", "--stage", "-z").split("\0")
    submodules = [entry.partition("\t")[2] for entry in staged if entry.startswith("160000 ")]
    for name in submodules:
        with suppress(OSError):
            (copy / name).rmdir()
    for name in filter(None, [".git", *untracked, *submodules]):
        link = copy / name
        if link.name != "__pycache__" and not os.path.lexists(link):
            with suppress(OSError):  # the revision has a file where this needs a folder
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(root / name)


def _moved(text: str, root: Path, copy: Path) -> str:
    """With each absolute path into the working tree, also one after `--option=`, leading into the copy."""

    def counterpart(found: re.Match[str]) -> str:
        path = Path(str(copy) + found[1])
        is_linked = not path.resolve().is_relative_to(
            copy
        )  # Python finds its virtual environment by such a path
        return found[0] if is_linked else str(path)

    return re.sub(
        rf"""(?<![\w/.-]){re.escape(str(root))}((?:/[^\s=,:;'"]*)?)(?![^\s=,:;'"])""",
        counterpart,
        text,
    )


def _git(*arguments: str, failure: str = "", variables: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            ["git", *arguments], capture_output=True, env={**os.environ, **(variables or {})}
        )
    except OSError as error:
        raise UsageError(f"--against needs git: {error.strerror}") from None
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UsageError(f"{failure or 'git failed'} ({complaint})")
    return os.fsdecode(done.stdout)

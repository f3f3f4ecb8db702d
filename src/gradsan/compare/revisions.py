"""Checks out another revision in a temporary folder, leaving the working tree and index alone."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gradsan.compare.command_lines import CommandLine
from gradsan.model.errors import UsageError

_SUBMODULE_MODE = "160000 "
"""How the entry of a submodule begins in `git ls-files --stage`."""


@contextmanager
def checked_out(revision: str, line: CommandLine) -> Iterator[CommandLine]:
    """The same command for that revision. Untracked files, such as data, are shared with it."""
    top = _git("rev-parse", "--show-toplevel", failure="--against needs a git repository")
    root = Path(top.strip()).resolve()
    commit = _commit_of(revision)
    with tempfile.TemporaryDirectory(prefix="gradsan-") as temporary:
        copy = Path(temporary, root.name).resolve()
        _export(commit, root, copy)
        _link_untracked(root, copy)
        here = Path.cwd().resolve().relative_to(root)
        if not (copy / here).is_dir():
            raise UsageError(f"{revision} does not have the folder {here}")
        yield CommandLine(
            label=f"{line.label} (at {revision})",
            words=[_moved(word, root, copy) for word in line.words],
            variables={name: _moved(value, root, copy) for name, value in line.variables.items()},
            folder=str(copy / here),
            moved={str(root): str(copy)},
        )


def _commit_of(revision: str) -> str:
    unknown = f"git knows no revision {revision!r}"
    name = f"{revision}^{{commit}}"
    return _git("rev-parse", "--verify", "--end-of-options", name, failure=unknown).strip()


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
    submodules = [entry.partition("\t")[2] for entry in staged if entry.startswith(_SUBMODULE_MODE)]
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
    """Points each absolute path into the working tree at the copy, also after `--option=`."""

    def counterpart(match: re.Match[str]) -> str:
        path = Path(str(copy) + match[1])
        # What the copy only links to keeps its path: Python finds its virtual environment by it.
        is_linked = not path.resolve().is_relative_to(copy)
        return match[0] if is_linked else str(path)

    starts_a_path = r"(?<![\w/.-])"
    in_a_path = r"""[^\s=,:;'"]"""
    pattern = f"{starts_a_path}{re.escape(str(root))}((?:/{in_a_path}*)?)(?!{in_a_path})"
    return re.sub(pattern, counterpart, text)


def _git(
    *arguments: str, failure: str = "git failed", variables: dict[str, str] | None = None
) -> str:
    environment = os.environ | (variables or {})
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, env=environment)
    except OSError as error:
        raise UsageError(f"--against needs git: {error.strerror}") from None
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UsageError(f"{failure} ({complaint})")
    return os.fsdecode(done.stdout)

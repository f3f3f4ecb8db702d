"""`gradsan fix` under each of the ways in which a system can contain it."""

import functools
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

import systems
from gradsan.trials.sandbox import probing

UNPRIVILEGED = ["unshare", "--map-user=1000", "--map-group=1000"]
PREFIXES = {
    "mounts": [],
    "python": ["env", "GRADSAN_SCRATCH=python"],
    "unprivileged": UNPRIVILEGED,
    **{name: systems.command(name) for name in systems.FORBIDDEN},
}
BOTH = ["mounts", "python"]
ALL = [name for name in PREFIXES if name != "bare"]
WITH_MOUNTS = ["mounts", "unprivileged", "without-seccomp"]


@functools.cache
def strongest():
    return probing.strongest(allows_network=False)


@functools.cache
def is_available(layer):
    if sys.platform != "linux":
        return False
    if layer == "unprivileged" and not (shutil.which("unshare") and subprocess.call([*UNPRIVILEGED, "true"]) == 0):
        return False
    return strongest().has_own_network if layer in WITH_MOUNTS else strongest().has_filter


def command(layer, *arguments):
    if not is_available(layer):
        pytest.skip(f"this system cannot provide the layer {layer}")
    return [*PREFIXES[layer], sys.executable, "-m", "gradsan", "fix", *map(str, arguments)]


def fix(layer, *arguments, cwd, env=None, stdin=subprocess.DEVNULL):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **(env or {})}
    options = {"cwd": cwd, "env": environment, "stdin": stdin, "capture_output": True, "text": True, "timeout": 600}
    return subprocess.run(command(layer, *arguments), **options)


def run_script(layer, folder, source, *flags, **options):
    """For a program without torch, which is quick. Gives all that was said; the program must reach its end."""
    (folder / "main.py").write_text(f"{textwrap.dedent(source)}\nraise SystemExit('reached its end')\n")
    done = fix(layer, *flags, "main.py", cwd=folder, **options)
    assert done.returncode == 2 and "gradsan knows: reached its end" in done.stderr, done.stderr
    return done.stderr

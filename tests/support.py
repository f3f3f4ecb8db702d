"""Ways to run programs: in this process under watch(), or for real through the command line."""

import contextlib
import gc
import io
import json
import os
import runpy
import subprocess
import sys
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

import gradsan
from gradsan.compat import ignoring_warnings
from gradsan.observe import stacks
from gradsan.source import ownership

TESTS = Path(__file__).parent
CASES = TESTS / "cases"
TEST_FILES = [str(path) for path in TESTS.glob("*.py")]
TEST_MODULES = [path.stem for path in TESTS.glob("*.py")] + [
    f"programs.{path.stem}" for path in TESTS.glob("programs/*.py")
]
PRELUDE = "import torch\nfrom torch import nn\nimport torch.nn.functional as F\ntorch.manual_seed(0)\n"


def write(folder, source, name="main.py", prelude=PRELUDE):
    path = Path(folder) / name
    path.write_text(prelude + textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


@contextlib.contextmanager
def all_warnings():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen


def freeze_heap():
    """From now on neither the collector nor gradsan's scans go through the objects that exist already."""
    gc.collect()
    gc.freeze()


def here():
    return sys._getframe(1).f_lineno


def line_of(path, marker):
    (number,) = [i for i, line in enumerate(Path(path).read_text("utf-8").splitlines(), 1) if marker in line]
    return number


@dataclass
class Outcome:
    findings: list
    error: BaseException | None
    printed: str

    @property
    def kinds(self):
        return [finding.kind for finding in self.findings]


@contextlib.contextmanager
def tests_as_a_library():
    """Or gradsan would search the tests' frames and modules for each variable, as parts of the user's program."""
    ownership._library_modules.update(TEST_MODULES)
    stacks.users_files.update(dict.fromkeys(TEST_FILES, False))
    try:
        yield
    finally:
        ownership._library_modules.difference_update(TEST_MODULES)
        stacks.users_files.update(dict.fromkeys(TEST_FILES, True))


def execute(path):
    """Runs a program here, and leaves the process as it was. Gives its exception, if any, and its output."""
    path, before, printed = Path(path), set(sys.modules), io.StringIO()
    argv, sys.argv = sys.argv, [str(path)]
    sys.path.insert(0, str(path.parent))
    try:
        with tests_as_a_library(), contextlib.redirect_stdout(printed), torch.enable_grad():
            runpy.run_path(str(path), run_name="__main__")
    except (Exception, SystemExit) as error:
        return error, printed.getvalue()
    finally:
        sys.argv = argv
        sys.path.remove(str(path.parent))
        for name in set(sys.modules) - before:
            if str(path.parent) in str(vars(sys.modules[name]).get("__file__")):
                del sys.modules[name]
    return None, printed.getvalue()


def watched(path, **options):
    watch, error = gradsan.watch(**options), None
    try:
        with ignoring_warnings(), watch:
            error, printed = execute(path)
            if error:
                raise error
    except BaseException as raised:
        if raised is not error:
            raise
    assert watch.notices == []
    return Outcome(watch.findings, error, printed)


def results(printed):
    """Without what libraries print."""
    return [line for line in printed.splitlines() if line.startswith("result")]


def python(*arguments, cwd, env=None, text=True, run_process=subprocess.run, **options):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    options.setdefault("input", "" if text else b"")
    command = [sys.executable, *map(str, arguments)]
    return run_process(command, cwd=cwd, env=environment, capture_output=True, text=text, timeout=600, **options)


def cli(*arguments, cwd, **options):
    return python("-m", "gradsan", *arguments, cwd=cwd, **options)


def run(*arguments, cwd, **options):
    """`gradsan run`, with its JSON report."""
    done = cli("run", "--json", "report.json", *arguments, cwd=cwd, **options)
    return done, json.loads((Path(cwd) / "report.json").read_text())


CARRIED = """
    cell, state = nn.RNNCell(2, 4), torch.zeros(1, 4)
    for x in torch.randn(5, 1, 2):
        state = cell(x, state)
        state.sum().backward()
"""

AWKWARD = ["</script><b>x", "a\"b'c", "back\\slash\\N\\", "[bold red]x[/]", "状态 &amp; {x}"]
"""Text that some output might take for markup."""

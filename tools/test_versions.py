"""Runs the tests on the oldest supported PyTorch, the pinned one and the newest, each with another Python.

`test_versions.py [PYTEST ARGUMENTS]`. Each environment is kept in .venv-VERSION and can take several GB.
"""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MATRIX = {"3.11": "torch==2.13.0", "3.12": "torch==2.10.*", "3.13": "torch"}


def interpreter(version):
    installed = glob.glob(os.path.expanduser(f"~/.pyenv/versions/{version}.*/bin/python"))
    return next(iter(installed), None) or shutil.which(f"python{version}") or sys.exit(f"no Python {version} found")


def passes(version, torch):
    folder = ROOT / f".venv-{version}"
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    commands = [
        [interpreter(version), "-m", "venv", folder],
        [python, "-m", "pip", "install", "--quiet", "--upgrade", torch, "-e", ".[dev]"],
        [python, "-c", "import sys, torch; print('torch', torch.__version__, 'on Python', sys.version.split()[0])"],
        [python, "-m", "pytest", "-q", "-n", "auto", *sys.argv[1:]],
    ]
    return all(subprocess.run(command, cwd=ROOT).returncode == 0 for command in commands)


if failed := [f"{torch} on Python {version}" for version, torch in MATRIX.items() if not passes(version, torch)]:
    sys.exit(f"failed: {', '.join(failed)}")

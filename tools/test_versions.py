"""Runs the core tests on other versions of Python and PyTorch: `test_versions.py [NAME ...]`, by default all.

Old versions are conda-forge's small CPU builds, so this needs micromamba. Each environment is kept in .venv-NAME.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
DECLARED = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["metadata"]["hooks"]["custom"]
LOWEST = [requirement.replace(">=", "==", 1) for requirement in DECLARED["dependencies"]]
CURRENT = ["pytest", "pytest-xdist", "hypothesis", "ipython"]
MATRIX = {
    "oldest": (
        ["python=3.10", "pytorch=2.4.0=cpu_generic*", "numpy<2"],
        [*LOWEST, "pytest==6.2.5", "pytest-xdist==2.5.0", "hypothesis==6.100.0", "ipython==7.34.0"],
    ),
    "2.6": (["python=3.11", "pytorch=2.6.0=cpu_generic*", "numpy"], CURRENT),
    "2.8": (["python=3.12", "pytorch=2.8.0=cpu_generic*", "numpy"], CURRENT),
    "2.10": (["python=3.13", "pytorch=2.10.0=cpu_generic*", "numpy"], CURRENT),
    "newest": (["python=3.14"], ["torch", "numpy", *CURRENT]),
}
CORE = ["contract", "second_backward", "silent_faults", "manual", "environments", "same_gradients"]
FIXING = ["fix", "gradient_check", "trial_files", "trial_network", "trial_failures"]
TESTS = [
    *(f"tests/test_{name}.py" for name in CORE + FIXING),
    "tests/test_cases.py::test_the_findings_are_the_known_answer",
]
SAY_VERSIONS = "import sys, torch; print('torch', torch.__version__, 'on Python', sys.version.split()[0])"


def succeeds(*command):
    return subprocess.run(command, cwd=ROOT).returncode == 0


def python_of(name):
    return ROOT / f".venv-{name}" / "bin" / "python"


def installs(name):
    packages, requirements = MATRIX[name]
    python = python_of(name)
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", python.parents[1], "--channel", "conda-forge"]
    if not python.exists() and not succeeds(*create, "pip", *packages):
        return False
    if not succeeds(python, "-m", "pip", "install", "--quiet", "-e", ".", *requirements):
        return False
    return succeeds(python, "-m", "compileall", "-q", "src")


def passes(name):
    python = python_of(name)
    if not (installs(name) and succeeds(python, "-c", SAY_VERSIONS)):
        return False
    return succeeds(python, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-n", "auto", *TESTS)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", default=list(MATRIX), metavar="NAME")
parser.add_argument("--install-only", action="store_true", help="make the environments, and run no test")
options = parser.parse_args()
check = installs if options.install_only else passes
if failed := [name for name in options.names if not check(name)]:
    sys.exit(f"failed: {', '.join(failed)}")

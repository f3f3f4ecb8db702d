"""Stands in for a script whose contents a trial has replaced."""

import os
import sys
from types import ModuleType

from gradsan.source import files


def _run_script() -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    sys.modules["__main__"] = main = ModuleType("__main__")
    main.__file__ = path
    exec(
        compile(files.overlay[os.path.realpath(path)], path, "exec", dont_inherit=True), vars(main)
    )


if __name__ == "__main__":
    _run_script()

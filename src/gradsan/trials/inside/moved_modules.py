"""Imports a project from a copy, even if an editable install or PYTHONPATH names the original."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder


class _Finder:
    def __init__(self, original: str, copy: str) -> None:
        self._original = original
        self._copy = copy

    def moved(self, path: str) -> str:
        """Unchanged if the copy only links to it, as to a virtual environment."""
        real = os.path.realpath(path)
        if not (real + os.sep).startswith(self._original + os.sep):
            return path
        counterpart = self._copy + real[len(self._original) :]
        return path if os.path.realpath(counterpart) == real else counterpart

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if path is not None or name in sys.stdlib_module_names:
            return None
        sys.path[:] = [self.moved(entry) if os.path.isabs(entry) else entry for entry in sys.path]
        if PathFinder.find_spec(name):
            return None
        spec = self._ask_other_finders(name)
        if spec is None or not spec.has_location or spec.origin is None:
            return spec
        origin = self.moved(spec.origin)
        if origin == spec.origin:
            return spec
        return importlib.util.spec_from_file_location(name, origin)

    def _ask_other_finders(self, name: str) -> ModuleSpec | None:
        """Some editable installs are import hooks, which know the package's folder."""
        for finder in list(sys.meta_path):
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, None)
                if spec:
                    return spec
        return None


def install(original: str, copy: str) -> None:
    sys.meta_path.insert(0, _Finder(original, copy))

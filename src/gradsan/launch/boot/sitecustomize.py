"""Python runs this at start-up in every process under `gradsan run`, whatever its version."""

import importlib.machinery
import importlib.util
import os
import sys


def _import_gradsan(folder: str) -> None:
    """Takes the launcher's own copy: this interpreter may have another, or none."""
    spec = importlib.machinery.PathFinder.find_spec("gradsan", [os.path.dirname(folder)])
    if spec and spec.loader and "gradsan" not in sys.modules:
        sys.modules["gradsan"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if sys.version_info[:2] >= (3, 10) and "GRADSAN_SETTINGS" in os.environ:
        _import_gradsan(os.path.dirname(os.path.dirname(here)))
        importlib.import_module("gradsan.launch.startup").install()
    # This file hides any other of its name, which must still run.
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start()

"""Waits in a watched process for `import torch`. A process that never imports it pays next to nothing."""

import importlib
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every Python process that the program starts
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

SETTINGS = "GRADSAN_SETTINGS"
OLDEST_TORCH = (2, 10)


def too_old(version: str) -> str | None:
    numbers = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    return (
        f"torch {version} is too old: gradsan needs 2.10 or newer"
        if len(numbers) == 2 and numbers < OLDEST_TORCH
        else None
    )


class _TorchFinder:
    def __init__(self, settings: str) -> None:
        self.settings = settings

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "torch":
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_watch(module: "ModuleType") -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                _watch(self.settings, str(getattr(module, "__version__", "")))

        loader.exec_module = execute_then_watch  # type: ignore[method-assign]
        return spec


def _watch(settings: str, version: str) -> None:
    import json

    try:
        if (problem := too_old(version)) is None:
            importlib.import_module("gradsan.runtime.process").start(json.loads(settings))
    except Exception as error:
        problem = f"cannot watch this process ({type(error).__name__}: {error})"
    if problem:
        print(f"gradsan: {problem}; the program goes on unwatched", file=sys.stderr)


def install() -> None:
    sys.meta_path.insert(0, _TorchFinder(os.environ[SETTINGS]))
    if '"trial":' in os.environ[SETTINGS]:
        import json

        if replacements := json.loads(os.environ[SETTINGS])["trial"]["replacements"]:
            importlib.import_module("gradsan.launch.overlay").install(replacements)

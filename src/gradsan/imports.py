"""Waiting for a module to be imported, and putting off the import of one."""

import importlib
import sys

TYPE_CHECKING = False  # importing typing would slow every Python process that the program starts
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _Finder:
    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name not in self.waiting:
            return None
        finders = [
            finder
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_then_tell(module: "ModuleType") -> None:
            del loader.exec_module
            execute(module)
            actions = self.waiting.pop(name, ())
            if not self.waiting and self in sys.meta_path:
                sys.meta_path.remove(self)
            for action in actions:
                action(module)

        loader.exec_module = execute_then_tell  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def after_import(name: str, action: "Callable[[ModuleType], None]") -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)


class LazyModule:
    """Stands for a module that most runs never need, and imports it when a name in it is read.

    Unlike importlib's LazyLoader, it is safe between threads, and code that goes through
    sys.modules cannot set it off.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith(
            "_"
        ):  # asked by tools that look at every object, such as `inspect` and `copy`
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)

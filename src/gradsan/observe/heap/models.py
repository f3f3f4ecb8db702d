"""The program's models, and the names of their modules."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from torch.nn import Module

from gradsan.model.graph import ModulePath
from gradsan.observe.heap.holders import Heap

_WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


@dataclass
class Models:
    """It holds the user's modules, so it must not outlive the question."""

    modules: dict[ModulePath, Module] = field(default_factory=dict)
    """In the order in which they were registered."""
    paths: dict[int, ModulePath] = field(default_factory=dict)
    """By id."""

    def add(self, model: Module, prefix: ModulePath = ()) -> None:
        while type(model).__name__ in _WRAPPED:
            self.paths[id(model)] = prefix
            model = getattr(model, _WRAPPED[type(model).__name__])
        for name, module in Module.named_modules(model):
            if id(module) not in self.paths:
                path = prefix + tuple(filter(None, name.split(".")))
                self.paths[id(module)] = path
                self.modules[path] = module

    def name(self, path: ModulePath | None) -> str:
        if path is None:
            return "(outside any module)"
        return ".".join(path) or f"({type(self.modules.get(path)).__name__} itself)"


def given(model: Module) -> Models:
    models = Models()
    models.add(model)
    return models


def found(heap: Heap, seen_running: Iterable[Module] = ()) -> Models:
    """A sole model is named as by named_modules(). With several, names start with a variable."""
    names = {}
    modules = {}
    for link in heap.instances(Module):
        names[id(link.value)] = str(heap.holder(link))
        modules[id(link.value)] = link.value
    for module in seen_running:
        modules[id(module)] = module
    tops = _outermost(modules.values())
    with_weights = list(filter(_has_parameters, tops))

    models = Models()
    for module in tops:
        if len(with_weights) == 1 and module is with_weights[0]:
            models.add(module)
            continue
        name = names.get(id(module), type(module).__name__)
        if (name,) in models.modules:
            name = f"{name} #{len(models.modules)}"
        models.add(module, (name,))
    return models


def _outermost(modules: Collection[Module]) -> list[Module]:
    inner = set()
    for module in modules:
        for part in Module.modules(module):
            if part is not module:
                inner.add(id(part))
    return [module for module in modules if id(module) not in inner]


def _has_parameters(module: Module) -> bool:
    return next(Module.parameters(module), None) is not None

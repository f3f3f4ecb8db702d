"""The program's models, and the names of their modules."""

from collections.abc import Iterable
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
                path = self.paths[id(module)] = prefix + tuple(filter(None, name.split(".")))
                self.modules[path] = module

    def name(self, path: ModulePath | None) -> str:
        if path is None:
            return "(outside any module)"
        return ".".join(path) or f"({type(self.modules.get(path)).__name__} itself)"


def given(model: Module) -> Models:
    (models := Models()).add(model)
    return models


def found(heap: Heap, seen_running: Iterable[Module] = ()) -> Models:
    """A sole model's modules are named as named_modules() does. With several, each name starts with a variable."""
    links = heap.instances(Module)
    names = {id(link.value): str(heap.holder(link)) for link in links}
    modules = {id(module): module for module in [*(link.value for link in links), *seen_running]}
    inner = {
        id(part)
        for module in modules.values()
        for part in Module.modules(module)
        if part is not module
    }
    tops = [module for key, module in modules.items() if key not in inner]
    trainable = [module for module in tops if next(Module.parameters(module), None) is not None]
    models = Models()
    for module in tops:
        name = names.get(id(module), type(module).__name__)
        prefix = (f"{name} #{len(models.modules)}" if (name,) in models.modules else name,)
        models.add(module, () if len(trainable) == 1 and module is trainable[0] else prefix)
    return models

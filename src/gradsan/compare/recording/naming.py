"""What the program calls its modules and its bare weights."""

import gc
from functools import cached_property
from types import FrameType

import torch
from torch.nn import Module

from gradsan._torch import shards
from gradsan.observe import stacks
from gradsan.observe.heap import holders


def all_modules() -> list[Module]:
    modules = []
    for value in gc.get_objects():
        if issubclass(type(value), Module) and "_modules" in vars(value):
            modules.append(value)
    return modules


class Variables:
    """Names values by the program's variables. The heap is searched only once a name is needed."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    @cached_property
    def _heap(self) -> holders.Heap:
        return holders.search(stacks.users_frames(self._frame), holders.FULL)

    @cached_property
    def _links(self) -> dict[int, holders.Link]:
        links: dict[int, holders.Link] = {}
        for link in [*self._heap.tensors, *self._heap.instances(Module)]:
            links.setdefault(id(link.value), link)
        return links

    def name_of(self, value: Module | torch.Tensor) -> str:
        link = self._links.get(id(value))
        return str(self._heap.holder(link)) if link else type(value).__name__


def name_modules(
    modules: list[Module], variables: Variables, trained: set[int], used: set[int]
) -> dict[str, Module]:
    """Like named_modules(), but without the names that wrappers add.

    Each model's variable is a prefix, except for a model that is the only one to train.
    """
    models = _models(modules, trained | used)
    learners = [model for model in models if trained & _parameter_ids(model)]
    named: dict[str, Module] = {}
    seen: set[Module] = set()
    for model in models:
        prefix = "" if learners == [model] else variables.name_of(model)
        if prefix in named:
            prefix = f"{prefix} #{len(named)}"
        for path, module in Module.named_modules(model, seen, prefix):
            name = _without_wrappers(path)
            if name in named and _has_own_parameters(named[name]):
                name = path
            named[name] = module
    return named


def _without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in shards.WRAPPER_ATTRIBUTES)


def _has_own_parameters(module: Module) -> bool:
    return bool(list(Module.parameters(module, recurse=False)))


def _parameter_ids(module: Module) -> set[int]:
    return set(map(id, Module.parameters(module)))


def _models(modules: list[Module], wanted: set[int]) -> list[Module]:
    """The outermost modules that have any of these parameters."""
    inner: set[int] = set()
    for module in modules:
        inner.update(map(id, Module.children(module)))
    outermost = [module for module in modules if id(module) not in inner]
    # Largest first, so that a slice of a Sequential does not pass for a model of its own.
    outermost.sort(key=lambda module: len(_parameter_ids(module)), reverse=True)
    models = []
    covered: set[int] = set()
    for module in outermost:
        parameters = _parameter_ids(module)
        if parameters & wanted and not parameters <= covered:
            models.append(module)
            covered |= parameters
    return models

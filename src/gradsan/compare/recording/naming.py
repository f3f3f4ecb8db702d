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
    return [
        one for one in gc.get_objects() if issubclass(type(one), Module) and "_modules" in vars(one)
    ]


class Variables:
    """The search for them is made only if a name is asked for."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    @cached_property
    def _heap(self) -> holders.Heap:
        return holders.search(stacks.users_frames(self._frame), holders.FULL)

    @cached_property
    def _links(self) -> dict[int, holders.Link]:
        return {
            id(link.value): link
            for link in reversed([*self._heap.tensors, *self._heap.instances(Module)])
        }

    def name_of(self, value: Module | torch.Tensor) -> str:
        link = self._links.get(id(value))
        return str(self._heap.holder(link)) if link else type(value).__name__


def name_modules(
    modules: list[Module], variables: Variables, trained: set[int], used: set[int]
) -> dict[str, Module]:
    """As named_modules() does, without the names that wrappers add. Unless one model trains, each has a prefix."""
    models = _models(modules, trained | used)
    learners = [
        model for model in models if not trained.isdisjoint(map(id, Module.parameters(model)))
    ]
    named: dict[str, Module] = {}
    seen: set[Module] = set()
    for model in models:
        prefix = "" if learners == [model] else variables.name_of(model)
        if prefix in named:
            prefix = f"{prefix} #{len(named)}"
        for path, module in Module.named_modules(model, seen, prefix):
            name = ".".join(
                part for part in path.split(".") if part not in shards.WRAPPER_ATTRIBUTES
            )
            is_taken = (
                name in named
                and next(Module.parameters(named[name], recurse=False), None) is not None
            )
            named[path if is_taken else name] = module
    return named


def _models(modules: list[Module], wanted: set[int]) -> list[Module]:
    """The outermost modules that have any of these parameters."""
    inner = {id(part) for module in modules for part in Module.children(module)}
    tops = [
        (module, set(map(id, Module.parameters(module))))
        for module in modules
        if id(module) not in inner
    ]
    tops.sort(
        key=lambda top: len(top[1]), reverse=True
    )  # a slice of a Sequential is no model of its own
    models = []
    covered: set[int] = set()
    for module, parameters in tops:
        if parameters & wanted and not parameters <= covered:
            models.append(module)
            covered |= parameters
    return models

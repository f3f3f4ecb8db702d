"""Where leaves are kept, for when the search from the program's variables has not found them."""

import gc
from collections.abc import Iterator

from torch.nn import Module

from gradsan.model.holder import Holder, Part
from gradsan.model.leaves import Owner, Place


def _in_process() -> list[Module]:
    modules = [
        one for one in gc.get_objects() if issubclass(type(one), Module) and "_modules" in vars(one)
    ]
    inner = {id(part) for module in modules for part in Module.children(module)}
    return [module for module in modules if id(module) not in inner]


def owning(wanted: set[int]) -> list[Module]:
    """The models that have any of these parameters."""
    return [top for top in _in_process() if not wanted.isdisjoint(map(id, Module.parameters(top)))]


def places(wanted: set[int]) -> dict[int, Place]:
    """Every model in the process is looked at. Its class stands in for the variable that holds it."""
    return {key: place for top in _in_process() for key, place in _places_in(top) if key in wanted}


def _places_in(model: Module) -> Iterator[tuple[int, Place]]:
    modules = dict(Module.named_modules(model))
    for name, parameter in Module.named_parameters(model):
        labels = name.split(".")
        chain = [modules[".".join(labels[:depth])] for depth in range(len(labels))]
        owners = [Owner(id(module), "module", not module.training) for module in chain]
        parts = tuple(Part("attribute", label, "module") for label in labels)
        yield (
            id(parameter),
            Place(Holder(type(model).__name__, parts), (*owners, Owner(id(parameter), "tensor"))),
        )

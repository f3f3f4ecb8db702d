"""Where leaves are kept, for when the search from the program's variables has not found them."""

import gc
from collections.abc import Iterator

from torch.nn import Module

from gradsan.model.holder import Holder, Part
from gradsan.model.leaves import Owner, Place


def _in_process() -> list[Module]:
    """The modules that are not part of another."""
    modules = list(filter(_is_initialised_module, gc.get_objects()))
    inner: set[int] = set()
    for module in modules:
        inner.update(map(id, Module.children(module)))
    return [module for module in modules if id(module) not in inner]


def _is_initialised_module(value: object) -> bool:
    return issubclass(type(value), Module) and "_modules" in vars(value)


def owning(wanted: set[int]) -> list[Module]:
    """The models that have any of these parameters."""
    return [top for top in _in_process() if not wanted.isdisjoint(map(id, Module.parameters(top)))]


def places(wanted: set[int]) -> dict[int, Place]:
    """A model's class stands in for the variable that holds it."""
    places = {}
    for model in _in_process():
        for leaf, place in _places_in(model):
            if leaf in wanted:
                places[leaf] = place
    return places


def _places_in(model: Module) -> Iterator[tuple[int, Place]]:
    modules = dict(Module.named_modules(model))
    for name, parameter in Module.named_parameters(model):
        labels = name.split(".")
        chain = [modules[".".join(labels[:depth])] for depth in range(len(labels))]
        owners = [Owner(id(module), "module", not module.training) for module in chain]
        parts = tuple(Part("attribute", label, "module") for label in labels)
        owners.append(Owner(id(parameter), "tensor"))
        yield id(parameter), Place(Holder(type(model).__name__, parts), tuple(owners))

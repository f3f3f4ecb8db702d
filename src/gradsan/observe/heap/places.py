"""Where the program keeps its leaves."""

import torch
from torch.nn import Module

from gradsan._torch import nodes
from gradsan.model.leaves import Owner, Place
from gradsan.observe.heap import members
from gradsan.observe.heap.holders import Heap, Link


class Places:
    """For each leaf, the way to it through its model; one that only an optimizer holds has none."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._owners: dict[int, tuple[Owner, ...]] = {}
        """This and the next are by the id of a link. Most ways share all but their last steps."""
        self._is_in_optimizer: dict[int, bool] = {}
        self._places: dict[int, Place] = {}
        self._best: dict[int, Link] = {}
        for link in heap.tensors:
            if not self._leads_through_optimizer(link):
                self._consider(link)

    def of(self, wanted: set[int]) -> dict[int, Place]:
        return {
            key: self._places.get(key) or self._place(key) for key in self._best if key in wanted
        }

    def _consider(self, link: Link) -> None:
        known = self._best.setdefault(id(link.value), link)
        if not _is_in_module(link):
            return
        if known is not link and not _is_in_module(known):
            self._best[id(link.value)] = link
        if (node := nodes.settled_grad_fn(link.value)) is not None:
            leaves = [
                other.variable
                for other in nodes.walk([node], 3) or ()
                if type(other) is nodes.ACCUMULATE_GRAD
            ]
            if len(leaves) == 1:
                self._best.setdefault(id(leaves[0]), link)

    def _leads_through_optimizer(self, link: Link) -> bool:
        owner = link.previous
        if owner is None:
            return False
        if id(owner) not in self._is_in_optimizer:
            self._is_in_optimizer[id(owner)] = owner.is_inside(torch.optim.Optimizer)
        return self._is_in_optimizer[id(owner)]

    def _place(self, leaf: int) -> Place:
        link = self._best[leaf]
        owners = (*self._owners_up_to(link.previous), Owner(id(link.value), "tensor"))
        place = self._places[leaf] = Place(self._heap.holder(link), owners, id(link.value) != leaf)
        return place

    def _owners_up_to(self, link: Link | None) -> tuple[Owner, ...]:
        if link is None:
            return ()
        if id(link) not in self._owners:
            before = link.previous
            if before is not None and id(before) not in self._owners:
                self._owners[id(before)] = tuple(map(_owner, before.chain()))
            self._owners[id(link)] = (*self._owners_up_to(before), _owner(link))
        return self._owners[id(link)]


def places(heap: Heap, wanted: set[int]) -> dict[int, Place]:
    return Places(heap).of(wanted)


def _is_in_module(link: Link) -> bool:
    return link.owner is not None and issubclass(type(link.owner.value), Module)


def _owner(link: Link) -> Owner:
    kind, identity = type(link.value), id(link.value)
    if issubclass(kind, Module):
        return Owner(identity, "module", members.attributes(link.value).get("training") is False)
    if issubclass(kind, torch.Tensor):
        return Owner(identity, "tensor")
    return Owner(identity, "container" if issubclass(kind, list | dict | tuple) else "object")

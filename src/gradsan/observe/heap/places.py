"""Where the program keeps its leaves."""

import torch
from torch.nn import Module

from gradsan._torch import nodes
from gradsan.model.leaves import Owner, Place
from gradsan.observe.heap import members
from gradsan.observe.heap.holders import Heap
from gradsan.observe.heap.links import Link

_NODES_OF_A_COPY = 3
"""A leaf, its move and its cast. A larger graph is a result, and is not worth a walk."""


class Places:
    """The path to each leaf through its model. One that only an optimizer holds has none."""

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
        return {leaf: self._place(leaf) for leaf in self._best if leaf in wanted}

    def _consider(self, link: Link) -> None:
        known = self._best.setdefault(id(link.value), link)
        if not _is_in_module(link):
            return
        if known is not link and not _is_in_module(known):
            self._best[id(link.value)] = link
        # A module that keeps `nn.Parameter(...).to(device)` holds its leaf only through that copy.
        node = nodes.settled_grad_fn(link.value)
        if node is None:
            return
        below = nodes.walk([node], _NODES_OF_A_COPY) or ()
        leaves = [other.variable for other in below if type(other) is nodes.ACCUMULATE_GRAD]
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
        if leaf not in self._places:
            link = self._best[leaf]
            owners = (*self._owners_up_to(link.previous), Owner(id(link.value), "tensor"))
            is_copy = id(link.value) != leaf
            self._places[leaf] = Place(self._heap.holder(link), owners, is_copy)
        return self._places[leaf]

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
    kind = type(link.value)
    identity = id(link.value)
    if issubclass(kind, Module):
        is_in_eval_mode = members.attributes(link.value).get("training") is False
        return Owner(identity, "module", is_in_eval_mode)
    if issubclass(kind, torch.Tensor):
        return Owner(identity, "tensor")
    return Owner(identity, "container" if issubclass(kind, list | dict | tuple) else "object")

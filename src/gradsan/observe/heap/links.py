"""How a live value is reached from a variable, and the same as plain data."""

from collections import deque
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.distributions import Distribution

from gradsan.model.holder import Part
from gradsan.model.site import Site
from gradsan.observe.heap.members import is_a, is_users_class, length, members, tensor_fields

_LONG_QUEUE = 1000
"""A deque that may grow to this length is a replay buffer, and not a window of recent values."""
_ITEMS_TO_COMPARE = 16


class Link(NamedTuple):
    """A value, and the last step on the way to it."""

    value: Any
    access: str
    """One of "variable", "attribute", "index", "key" and "hidden"."""
    label: object
    owner: "Link | None" = None
    frame: Site | None = None
    """For a local variable, where its function stands."""

    @property
    def previous(self) -> "Link | None":
        """The link before it on the way from a variable."""
        return None if self.access == "variable" else self.owner

    def chain(self) -> list["Link"]:
        """From the variable to this link."""
        link = self
        links = [link]
        while link.owner is not None and link.access != "variable":
            link = link.owner
            links.append(link)
        return links[::-1]

    def is_inside(self, kind: type) -> bool:
        return any(is_a(link.value, kind) for link in self.chain())


def part_of(link: Link) -> Part:
    assert link.owner is not None
    container = link.owner.value
    access: Any = link.access
    if is_a(container, torch.nn.Module):
        if access != "key":
            return _part_of_module(access, str(link.label))
    elif not is_a(container, torch.Tensor) and (fields := tensor_fields(container)):
        name = "distribution" if is_a(container, Distribution) else "frozen"
        return Part("attribute", str(link.label), name, fields=fields)
    name = _name_of_container(type(container))
    is_bounded = name == "deque" and _is_window(container)
    return Part(access, _label_of(link), name, length(container), _is_mixed(container), is_bounded)


@lru_cache(maxsize=256)
def _part_of_module(access: Any, label: str) -> Part:
    return Part(access, label, "module")


def _name_of_container(kind: type) -> str:
    """Empty for an object or a module of the user's own."""
    if issubclass(kind, torch.nn.Module):
        return "module"
    if issubclass(kind, torch.Tensor):
        return "tensor"
    for base in (tuple, list, dict, deque):
        if issubclass(kind, base):
            return base.__name__
    if issubclass(kind, ModuleType) or is_users_class(kind):
        return ""
    return "library"


def _label_of(link: Link) -> str:
    if link.access != "key":
        return str(link.label)
    return repr(link.label) if type(link.label) in (str, int) else "..."


def _is_mixed(container: object) -> bool:
    """Whether its items are of several types, as the fields of a record are."""
    if not length(container):
        return False
    types = {id(type(item)) for _, _, item in members(container, _ITEMS_TO_COMPARE)}
    return len(types) > 1


def _is_window(queue: deque[object]) -> bool:
    longest = deque.maxlen.__get__(queue)  # a subclass may have replaced the attribute
    return bool(longest) and longest < _LONG_QUEUE

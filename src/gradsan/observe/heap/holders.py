"""The search for who holds tensors: breadth first from the user's frames and modules, within a limits."""

import sys
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.distributions import Distribution

from gradsan.model.holder import Holder, Part
from gradsan.model.site import Site
from gradsan.observe import stacks
from gradsan.observe.heap.members import (
    ATOMS,
    BOUND_OBJECT,
    frame_variables,
    is_a,
    is_users_class,
    length,
    members,
    tensor_fields,
)
from gradsan.source.ownership import users_modules


class Limits(NamedTuple):
    objects: int
    seconds: float
    items: int
    """Of one container, on the first visit."""
    layers: int = sys.maxsize
    """Of the modules directly inside one module."""


ROUTINE = Limits(1500, 0.02, 8, 128)
"""For the routine checks of a healthy run."""
BRIEF = Limits(250, 0.004, 8, 128)
"""The same where glances keep running out, as in a large test suite. It begins with the local variables."""
TICK = Limits(6000, 0.03, 64, 256)
"""For a look at what a long forward pass keeps."""
QUESTION = Limits(20_000, 0.05, 32)
"""For the names in an answer of the engine."""
FULL = Limits(300_000, 0.5, 256)
"""For a finding."""
_LONG_QUEUE = 1000
"""A deque that may grow to this length is a replay buffer, and not a window of recent values."""


class Link(NamedTuple):
    """How a value was reached."""

    value: Any
    access: str
    label: object
    owner: "Link | None" = None
    frame: Site | None = None

    @property
    def previous(self) -> "Link | None":
        """The one before it on the way from a variable."""
        return None if self.access == "variable" else self.owner

    def chain(self) -> list["Link"]:
        links = [link := self]
        while link.owner is not None and link.access != "variable":
            links.append(link := link.owner)
        return links[::-1]

    def is_inside(self, kind: type) -> bool:
        return any(is_a(link.value, kind) for link in self.chain())


@dataclass
class Heap:
    """What a search found. It holds the user's objects, so it must not outlive the check."""

    tensors: list[Link]
    visited: dict[int, Link]
    frames: list[FrameType]
    gave_up: bool
    _parts: dict[int, tuple[Link, Part]] = field(default_factory=dict)
    """By the id of each link, which is kept so that its id stays taken."""

    def holder(self, link: Link) -> Holder:
        if type(link.label) is tuple and (borrowed := self._keyed_by_identity(link)) is not None:
            return borrowed
        root, *rest = link.chain()
        return Holder(str(root.label), tuple(map(self._part_of, rest)), root.frame)

    def _part_of(self, link: Link) -> Part:
        """The ways to the parameters of a large model share all but their last steps."""
        if id(link) not in self._parts:
            self._parts[id(link)] = link, _part(link)
        return self._parts[id(link)][1]

    def _keyed_by_identity(self, link: Link) -> Holder | None:
        """A cache entry under (id(module), "weight") is known to the user as module.weight."""
        key = link.label
        if (
            type(key) is tuple
            and [type(item) for item in key] == [int, str]
            and key[0] in self.visited
        ):
            owner = self.holder(self.visited[key[0]])
            return Holder(owner.root, (*owner.parts, Part("attribute", key[1], "cache")))
        return None

    def instances(self, kind: type) -> list[Link]:
        return [link for link in self.visited.values() if is_a(link.value, kind)]


def _part(link: Link) -> Part:
    assert link.owner is not None
    container = link.owner.value
    kind = type(container)
    if issubclass(kind, torch.nn.Module) and link.access != "key":
        return _part_of_module(link.access, str(link.label))
    name = next(
        (base.__name__ for base in (tuple, list, dict, deque) if issubclass(kind, base)), ""
    )
    if issubclass(kind, torch.nn.Module):
        name = "module"
    elif issubclass(kind, torch.Tensor):
        name = "tensor"
    elif fields := tensor_fields(container):
        name = "distribution" if issubclass(kind, Distribution) else "frozen"
        return Part("attribute", str(link.label), name, fields=fields)
    elif not name and not issubclass(kind, ModuleType) and not is_users_class(kind):
        name = "library"
    mixed = (
        len({id(type(item)) for _, _, item in members(container, 16)}) > 1
        if length(container)
        else False
    )
    bounded = name == "deque" and (deque.maxlen.__get__(container) or _LONG_QUEUE) < _LONG_QUEUE
    label = link.label
    if link.access == "key":
        label = repr(label) if type(label) in (str, int) else "..."
    return Part(link.access, str(label), name, length(container), mixed, bounded)  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _part_of_module(access: Any, label: str) -> Part:
    return Part(access, label, "module")


def search(
    frames: list[FrameType], limits: Limits, *, libraries: bool = False, extra: Iterable[Link] = ()
) -> Heap:
    queue = deque([*extra, *_roots(frames, limits is FULL)])
    later: deque[Link] = deque(_library_roots() if libraries else ())
    while limits is BRIEF and queue and queue[-1].frame is None:
        later.appendleft(queue.pop())
    heap = Heap([], {}, frames, gave_up=False)
    deadline, left = time.thread_time() + limits.seconds, limits.objects
    cut_short: list[Link] = []
    turns = count()

    def expand(link: Link, most: int) -> int:
        try:
            found = members(link.value, most, limits.layers)
        except (
            Exception
        ):  # another thread changed it, or it is too odd to read; the search can do without
            return 0
        for access, label, item in found:
            kind = id(type(item))
            if kind not in ATOMS and (kind not in _PLAIN or item):
                # A module is best known by its path, and not as the `self` of a method that was kept somewhere.
                is_detour = label is BOUND_OBJECT or "hidden" in (access, link.access)
                if is_detour and is_a(item, torch.nn.Module):
                    later.appendleft(Link(item, access, label, link))
                else:
                    queue.append(Link(item, access, label, link))
        return len(found)

    while queue or later or (cut_short and limits is FULL):
        # CPU time, so that a busy machine does not change what is found. Reading that clock is slow.
        if left <= 0 or (next(turns) % 64 == 63 and time.thread_time() > deadline):
            heap.gave_up = True
            break
        if not queue and not later:
            large = cut_short.pop()
            heap.gave_up |= length(large.value) > left
            left -= expand(large, left)
            continue
        link = (queue or later).popleft()
        value = link.value
        left -= 1
        if is_a(value, torch.Tensor):
            heap.tensors.append(
                link
            )  # never its .grad: reading that while another thread sets it crashes
        elif id(value) not in heap.visited:
            heap.visited[id(value)] = link
            left -= expand(link, limits.items) // 8
            if length(value) > limits.items:
                cut_short.append(link)
    return heap


_PLAIN = frozenset(map(id, (list, tuple, dict, set, OrderedDict)))
_NOTEBOOK_NAMES = frozenset({"In", "Out", "exit", "quit", "get_ipython", "_", "_ih", "_oh", "_dh"})


def _roots(frames: list[FrameType], everywhere: bool) -> list[Link]:
    namespaces: list[tuple[dict[str, Any], Site | None]] = [
        (frame_variables(frame), stacks.site_at(frame.f_code, frame.f_lasti)) for frame in frames
    ]
    seen = {id(frame.f_globals) for frame in frames if frame.f_code.co_name == "<module>"}
    others = [frame.f_globals for frame in frames] + (
        list(users_modules().values()) if everywhere else []
    )
    for namespace in others:
        if id(namespace) not in seen:
            seen.add(id(namespace))
            namespaces.append((dict(namespace), None))
    return [
        Link(value, "variable", name, None, site)
        for namespace, site in namespaces
        for name, value in namespace.items()
        if id(type(value)) not in ATOMS and type(name) is str and _is_users_name(name)
    ]


def _is_users_name(name: str) -> bool:
    numbered_output = name[0] == "_" and name[1:].isdigit()
    return name.isidentifier() and not (
        name.startswith("__") or name in _NOTEBOOK_NAMES or numbered_output
    )


def _library_roots() -> list[Link]:
    """The caches that PyTorch keeps in globals."""
    modules = [
        (name, m)
        for name, m in list(sys.modules.items())
        if name.startswith("torch.nn.") and type(m) is ModuleType
    ]
    return [
        Link(value, "variable", f"{module_name}.{name}")
        for module_name, module in modules
        for name, value in vars(module).items()
        if type(value) in (dict, list) and value and not name.startswith("__")
    ]

"""The search for who holds tensors: breadth first from the user's variables, within limits."""

import sys
import time
from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple, TypeGuard

import torch

from gradsan.model.holder import Holder, Part
from gradsan.observe.heap import roots
from gradsan.observe.heap.links import Link as Link
from gradsan.observe.heap.links import part_of
from gradsan.observe.heap.members import ATOMS, BOUND_OBJECT, is_a, length, members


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
"""The same, where those keep running out, as in a large test suite. It takes locals first."""
TICK = Limits(6000, 0.03, 64, 256)
"""For a look at what a long forward pass keeps."""
QUESTION = Limits(20_000, 0.05, 32)
"""For the names in an answer of the engine."""
FULL = Limits(300_000, 0.5, 256)
"""For a finding."""

_CONTAINERS = frozenset(map(id, (list, tuple, dict, set, OrderedDict)))
_TURNS_PER_CLOCK_READING = 64
"""Reading the thread's clock is a system call, which can cost more than a turn."""
_MEMBERS_PER_OBJECT = 8
"""Listing so many members counts as much as visiting one object."""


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
        if self._is_cache_key(link.label):
            return self._holder_of_cached(link.label)
        root, *rest = link.chain()
        return Holder(str(root.label), tuple(map(self._part_of, rest)), root.frame)

    def _part_of(self, link: Link) -> Part:
        """The paths to the parameters of a large model share all but their last parts."""
        if id(link) not in self._parts:
            self._parts[id(link)] = link, part_of(link)
        return self._parts[id(link)][1]

    def _is_cache_key(self, label: object) -> TypeGuard[tuple[int, str]]:
        """parametrize.cached() keeps a module's weight under the key (id(module), "weight")."""
        if type(label) is not tuple or list(map(type, label)) != [int, str]:
            return False
        return label[0] in self.visited

    def _holder_of_cached(self, key: tuple[int, str]) -> Holder:
        identity, attribute = key
        module = self.holder(self.visited[identity])
        return Holder(module.root, (*module.parts, Part("attribute", attribute, "cache")))

    def instances(self, kind: type) -> list[Link]:
        return [link for link in self.visited.values() if is_a(link.value, kind)]


def search(
    frames: list[FrameType], limits: Limits, *, libraries: bool = False, extra: Iterable[Link] = ()
) -> Heap:
    """`libraries` also searches PyTorch's own caches. `extra` are searched before the variables."""
    state = _Search(Heap([], {}, frames, gave_up=False), limits)
    state.queue.extend(extra)
    state.queue.extend(roots.variables(frames, in_all_modules=limits is FULL))
    if libraries:
        state.later.extend(roots.library_caches())
    if limits is BRIEF:
        state.put_off_globals()
    state.run()
    return state.heap


class _Search:
    def __init__(self, heap: Heap, limits: Limits) -> None:
        self.heap = heap
        self.queue: deque[Link] = deque()
        self.later: deque[Link] = deque()
        """These give worse names, so they are searched when the queue is empty."""
        self._limits = limits
        self._objects_left = limits.objects
        self._large_containers: list[Link] = []
        """Only their ends have been searched. A full search comes back to them last of all."""

    def put_off_globals(self) -> None:
        while self.queue and self.queue[-1].frame is None:
            self.later.appendleft(self.queue.pop())

    def run(self) -> None:
        # It counts CPU time, so that a busy machine does not change what is found.
        deadline = time.thread_time() + self._limits.seconds
        turns = 0
        while self.queue or self.later or self._large_containers:
            turns += 1
            reads_clock = turns % _TURNS_PER_CLOCK_READING == 0
            if self._objects_left <= 0 or (reads_clock and time.thread_time() > deadline):
                self.heap.gave_up = True
                return
            if self.queue:
                self._visit(self.queue.popleft())
            elif self.later:
                self._visit(self.later.popleft())
            else:
                self._search_whole(self._large_containers.pop())

    def _visit(self, link: Link) -> None:
        value = link.value
        self._objects_left -= 1
        if is_a(value, torch.Tensor):
            # Its .grad is left alone: reading that while another thread sets it crashes.
            self.heap.tensors.append(link)
            return
        if id(value) in self.heap.visited:
            return
        self.heap.visited[id(value)] = link
        self._objects_left -= self._enqueue_members(link, self._limits.items) // _MEMBERS_PER_OBJECT
        if self._limits is FULL and length(value) > self._limits.items:
            self._large_containers.append(link)

    def _search_whole(self, container: Link) -> None:
        if length(container.value) > self._objects_left:
            self.heap.gave_up = True
        self._objects_left -= self._enqueue_members(container, self._objects_left)

    def _enqueue_members(self, link: Link, most: int) -> int:
        """Gives how many there were."""
        try:
            listed = members(link.value, most, self._limits.layers)
        except Exception:  # another thread has changed it, or it is too odd to read
            return 0
        for access, label, item in listed:
            kind = id(type(item))
            if kind in ATOMS or (kind in _CONTAINERS and not item):
                continue
            member = Link(item, access, label, link)
            # A module is best known by its path, and not as the `self` of a method that was kept.
            is_detour = label is BOUND_OBJECT or "hidden" in (access, link.access)
            if is_detour and is_a(item, torch.nn.Module):
                self.later.appendleft(member)
            else:
                self.queue.append(member)
        return len(listed)

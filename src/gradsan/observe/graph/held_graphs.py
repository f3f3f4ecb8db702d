"""Finding what keeps graphs alive."""

import inspect
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile
from types import FrameType, FunctionType

import torch

from gradsan._torch import compiler, module_calls, nodes, saves, tensor_info
from gradsan._torch.nodes import LiveNode
from gradsan.model.graph import Graph, Node, State
from gradsan.model.held import MANY_TENSORS, Fate, HeldGraphs, HoldingVariable
from gradsan.model.holder import Holder
from gradsan.model.site import Site, Stack
from gradsan.observe import stacks
from gradsan.observe.graph import held_bytes, snapshot
from gradsan.observe.graph.records import Span, record_of, stack_of, step_of
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap import members
from gradsan.observe.heap.holders import Heap
from gradsan.observe.heap.links import Link
from gradsan.observe.heap.stores import StoreFinder

_LARGE_COLLECTION = 8
_MOST_UNNAMED_LINES = 8
"""Each line costs a walk of all the graphs that it has made."""
_FOLLOWED_ROUNDS = (1, 32)
"""Of each line, the nodes of these rounds get a hook."""
_SPENT_STEPS = 3
"""A pile is spent if backward calls have gone through the graphs of so many of its steps."""
_MANY_STEPS = 12
_NODES_OF_LARGE_STEP = 2000
Complete = Callable[[Snapshot], object]
"""Adds to a snapshot what only the recorder knows."""


class _Tripwire:
    """A hook on some held nodes. If it dies without having run, no backward pass wanted them."""

    def __init__(self) -> None:
        self.fate = Fate()
        self.fate.alive = weakref.ref(self)

    def __call__(self, gradients: object) -> None:
        self.fate.used = True


compiler.hide(_Tripwire.__call__)


@dataclass
class LiveHoldingVariable:
    """See gradsan.model.held.HoldingVariable."""

    name: str
    complete: Complete
    finder: StoreFinder | None = None
    links: list[Link] = field(default_factory=list)
    holders: list[Holder] = field(default_factory=list)
    is_local_to_a_module: bool = False
    _described: dict[tuple[int, bool | None], HeldGraphs] = field(default_factory=dict)

    @cached_property
    def _roots(self) -> list[LiveNode]:
        return list(dict.fromkeys(nodes.settled_grad_fn(link.value) for link in self.links))

    @cached_property
    def _sample(self) -> list[LiveNode]:
        """The roots of a few steps, if each of many adds a large graph of its own. Else all."""
        by_step: dict[int | None, list[LiveNode]] = {}
        for root in sorted(self._roots, key=nodes.sequence):
            by_step.setdefault(step_of(root), []).append(root)
        steps = list(by_step.values())
        if len(steps) < _MANY_STEPS:
            return self._roots
        middle = steps[len(steps) // 2]
        if not _is_large_graph_of_one_step(middle):
            return self._roots
        return steps[0] + middle + steps[-3] + steps[-2] + steps[-1]

    @property
    def _is_sampled(self) -> bool:
        return self._sample is not self._roots

    @cached_property
    def _walked(self) -> dict[LiveNode, int]:
        return nodes.walk(self._sample) or {}

    @cached_property
    def _nodes(self) -> list[LiveNode]:
        unsampled_roots = [root for root in self._roots if root not in self._walked]
        return nodes.without_leaves(self._walked) + unsampled_roots

    @property
    def size(self) -> int:
        if not self.holders:
            return 0
        return max((part.size for part in self.holders[0].parts), default=0)

    def steps(self) -> int:
        return len(set(map(step_of, self._nodes)) - {None})

    def is_on_context(self) -> bool:
        return bool(nodes.outputs_on_context(self._roots[0]))

    def rounds(self) -> int:
        newest = max(self._roots, key=nodes.sequence)
        made = record_of(newest)
        if made is None:
            return 0
        if len(self._roots) >= MANY_TENSORS:
            return len(self._roots)
        rounds = 0
        for node in self._nodes:
            record = record_of(node) if type(node) is type(newest) else None
            if record and record.stack == made.stack:
                rounds += 1
        return rounds

    def graphs(self, rounds: int, *, unused: bool | None = None) -> HeldGraphs:
        if (rounds, unused) not in self._described:
            self._described[rounds, unused] = self._describe(rounds, unused)
        return self._described[rounds, unused]

    def _snapshot(self, walked: dict[LiveNode, int] | None, probe: bool | None) -> Snapshot:
        edges = [torch.autograd.graph.GradientEdge(root, 0) for root in self._roots]
        taken = snapshot.take(edges, probe=probe, walked=walked)
        self.complete(taken)
        return taken

    def _describe(self, rounds: int, unused: bool | None) -> HeldGraphs:
        # Unused graphs are looked for from inside an op, where it is not safe to unpack a save.
        probe: bool | None = True
        if unused:
            probe = False if saves.CAN_PEEK else None
        taken = self._snapshot(self._walked, probe)
        if unused is None:
            is_undecided = 0 < _spent_steps(taken.graph) < _SPENT_STEPS
            if is_undecided and self._is_sampled:
                taken = self._snapshot(None, probe)
            unused = _spent_steps(taken.graph) < _SPENT_STEPS

        held = HeldGraphs(taken.graph, self.holders, rounds, unused=unused)
        tensors = [link.value for link in self.links]
        held_bytes.count(held, taken, tensors, is_sampled=self._is_sampled)
        held.has_hook = tensor_info.has_hooks(tensors[0])
        held.on_context = nodes.outputs_on_context(self._roots[0])
        if held.on_context and (code := nodes.forward_code(self._roots[0])):
            held.function = Site(code.co_filename, code.co_firstlineno)
        return held

    def follow(self) -> Fate:
        # The held nodes may go unused while the rest of their graphs does not, so every line gets
        # a hook.
        tripwire = _Tripwire()
        rounds: Counter[Stack] = Counter()
        for node in self._nodes:
            line = stack_of(node)
            rounds[line] += 1
            if rounds[line] in _FOLLOWED_ROUNDS:
                node.register_prehook(tripwire)
        return tripwire.fate

    def find_store(self) -> None:
        collection = self.holders[0].collection() if self.finder else None
        if self.finder and collection:
            link = self.links[0].chain()[len(collection.parts) - 1]
            self.finder.find(collection.variable, _length_of(link))


def _is_large_graph_of_one_step(roots: list[LiveNode]) -> bool:
    ops = nodes.without_leaves(nodes.walk(roots) or ())
    if len(ops) < _NODES_OF_LARGE_STEP:
        return False
    return len(set(map(step_of, ops))) <= 2  # a line after the backward call counts as the next


def _length_of(link: Link) -> Callable[[], int]:
    """A function that gives the collection's length, or -1 once the program has let go of it."""
    # An attribute is looked up each time, since the program may assign a new collection to it.
    attribute = None
    box = [link.value]
    if link.access == "attribute" and link.owner and link.label:
        attribute = link.label
        box = [link.owner.value]

    def length() -> int:
        if sys.getrefcount(box[0]) <= 2:  # the box, and getrefcount() itself
            return -1
        if attribute is None:
            return members.length(box[0])
        for _, name, value in members.members(box[0], 0):
            if name == attribute:
                return members.length(value)
        return members.length(None)

    return length


def by_variable(
    heap: Heap, finder: StoreFinder, complete: Complete, *, gradients: bool
) -> list[HoldingVariable]:
    """The tensors with a graph, under the variable or the large collection that holds them."""
    links = list(heap.tensors)
    if gradients:
        links += _gradient_links(heap.tensors)
    inside_modules = dropwhile(lambda frame: not _runs_a_module(frame), reversed(heap.frames))
    forward_passes = stacks.stack_of(list(inside_modules))

    variables: dict[str, LiveHoldingVariable] = {}
    for link in links:
        if nodes.graph_of(link.value) is None:
            continue
        holder = _head_of_linked_list(heap.holder(link))
        name = _name_of(holder)
        if name not in variables:
            is_local = holder.frame in forward_passes and not holder.depth
            variables[name] = LiveHoldingVariable(
                name, complete, finder, is_local_to_a_module=is_local
            )
        variables[name].holders.append(holder)
        variables[name].links.append(link)
    return [*variables.values()]


def _gradient_links(links: Iterable[Link]) -> Iterator[Link]:
    for link in links:
        tensor = link.value
        if tensor.requires_grad and tensor.is_leaf and tensor.grad is not None:
            yield Link(tensor.grad, "attribute", "grad", link)


def _name_of(holder: Holder) -> str:
    collection = holder.collection()
    if collection and collection.parts[-1].size >= _LARGE_COLLECTION:
        return collection.variable
    return holder.variable


def _runs_a_module(frame: FrameType) -> bool:
    """Whether it is inside the call of a module, or is a forward() that was called directly."""
    if any(isinstance(caller, weakref.ref) for caller in module_calls.running(frame)):
        return True
    code = frame.f_code
    if not code.co_argcount:
        return False
    first_argument = members.frame_variables(frame).get(code.co_varnames[0])
    if not members.is_a(first_argument, torch.nn.Module):
        return False
    forward = inspect.getattr_static(type(first_argument), "forward")
    return type(forward) is FunctionType and forward.__code__ is code


def by_line(spans: Collection[weakref.ref[Span]], complete: Complete) -> list[HoldingVariable]:
    """All living tensors with a graph, by the line that made them.

    `spans` are those of this watch. What an earlier watch leaked is still alive, and is left out.
    """
    variables: dict[Stack, LiveHoldingVariable] = {}
    for tensor in tensor_info.python_tensors():
        node = nodes.graph_of(tensor)
        record = None if node is None else record_of(node)
        if record and weakref.ref(record.span) in spans:
            variable = variables.setdefault(record.stack, LiveHoldingVariable("", complete))
            variable.links.append(Link(tensor, "hidden", ""))
    largest_first = sorted(variables.values(), key=lambda variable: -len(variable.links))
    return [*largest_first[:_MOST_UNNAMED_LINES]]


def _head_of_linked_list(holder: Holder) -> Holder:
    """`last` for `last.previous.previous.previous.loss`."""
    parts = holder.parts
    for start in range(len(parts) - 2):
        three = parts[start : start + 3]
        are_attributes = all(part.access == "attribute" for part in three)
        if are_attributes and three[0].label == three[1].label == three[2].label:
            return Holder(holder.root, parts[:start], holder.frame)
    return holder


def _spent_steps(graph: Graph) -> int:
    return len({node.step for node in graph.nodes if _is_spent(node)})


def _is_spent(node: Node) -> bool:
    if node.leaf:
        return False
    if node.has(State.FREED):
        return True
    # grad(create_graph=True) only prepares a later backward pass, which will use the node again.
    call = node.ran_in
    return call is not None and (call.accumulates or not call.creates)

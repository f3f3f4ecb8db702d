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

from gradsan._torch import compiler, module_calls, nodes, saves
from gradsan._torch.nodes import LiveNode
from gradsan.model.graph import Graph, Node, State
from gradsan.model.held import MANY_TENSORS, Fate, HeldGraphs, HoldingVariable
from gradsan.model.holder import Holder
from gradsan.model.site import Site, Stack
from gradsan.observe import stacks
from gradsan.observe.graph import snapshot
from gradsan.observe.graph.records import Span, record_of
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap import members
from gradsan.observe.heap.holders import Heap, Link
from gradsan.observe.heap.stores import StoreFinder

_LARGE = 8
_MOST_FOLLOWED = 64
_SPENT_STEPS = 3
_MANY_STEPS, _LARGE_STEP, _LARGEST_STEP = 12, 2000, 200_000
"""The last two are in nodes."""
Complete = Callable[[Snapshot], object]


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
        """The roots of a few steps, if each of many has added a large graph of its own. Otherwise all of them."""
        by_step: dict[int | None, list[LiveNode]] = {}
        for root in sorted(self._roots, key=nodes.sequence):
            by_step.setdefault(_step_of(root), []).append(root)
        steps = list(by_step.values())
        if len(steps) < _MANY_STEPS:
            return self._roots
        middle = _inner(nodes.walk(steps[len(steps) // 2], _LARGEST_STEP) or ())
        if (
            len(middle) < _LARGE_STEP or len(set(map(_step_of, middle))) > 2
        ):  # a line may come after the backward call
            return self._roots
        places = (0, len(steps) // 2, -3, -2, -1)
        return [root for place in places for root in steps[place]]

    @cached_property
    def _walked(self) -> dict[LiveNode, int]:
        return nodes.walk(self._sample) or {}

    @cached_property
    def _nodes(self) -> list[LiveNode]:
        return _inner(self._walked) + [root for root in self._roots if root not in self._walked]

    @property
    def size(self) -> int:
        return max((part.size for holder in self.holders[:1] for part in holder.parts), default=0)

    def steps(self) -> int:
        return len(set(map(_step_of, self._nodes)) - {None})

    def is_on_context(self) -> bool:
        return bool(nodes.outputs_on_context(self._roots[0]))

    def rounds(self) -> int:
        newest = max(self._roots, key=nodes.sequence)
        if (made := record_of(newest)) is None:
            return 0
        if len(self._roots) >= MANY_TENSORS:
            return len(self._roots)
        alike = (record_of(node) for node in self._nodes if type(node) is type(newest))
        return sum(record is not None and record.stack == made.stack for record in alike)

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
        # Probing saves unpacks them, which is not safe inside an op, where unused graphs are looked for.
        probe = None if unused and not saves.CAN_PEEK else not unused
        taken = self._snapshot(self._walked, probe)
        if unused is None:
            spent = _spent_steps(taken.graph)
            if (
                0 < spent < _SPENT_STEPS and self._sample is not self._roots
            ):  # the sample does not tell
                taken = self._snapshot(None, probe)
                spent = _spent_steps(taken.graph)
            unused = spent < _SPENT_STEPS
        whole = [node for node in taken.graph.nodes if node.leaf or node.inputs]
        steps = {node.step for node in taken.graph.nodes if not node.leaf}
        # The newest step is not counted in the bytes: its backward call may have yet to free them.
        under_way = (
            {None, max(step or 0 for step in steps)} if len(steps) > 3 and not unused else set()
        )
        settled = [node for node in whole if node.leaf or node.step not in under_way]
        storages = dict(_storages(taken, settled))
        counted = max(rounds - bool(under_way), 1)
        is_sample = self._sample is not self._roots and len(whole) < len(taken.graph.nodes)
        total = _estimate_bytes(taken, settled, counted) if is_sample else sum(storages.values())
        found = HeldGraphs(taken.graph, self.holders, rounds, round(total / counted), unused)
        own = dict(nodes.storage_of(link.value) for link in self.links)
        found.own_bytes_per_round = round(sum(own.values()) / max(rounds, 1))
        unsaved = sum(size for storage, size in own.items() if storage not in storages)
        found.all_bytes_per_round = found.bytes_per_round + round(unsaved / max(rounds, 1))
        found.has_hook, found.on_context = (
            nodes.has_hooks(self.links[0].value),
            nodes.outputs_on_context(self._roots[0]),
        )
        if found.on_context and (code := nodes.forward_code(self._roots[0])):
            found.function = Site(code.co_filename, code.co_firstlineno)
        return found

    def follow(self) -> Fate:
        """The held nodes may be unused while the rest of their graphs is not, so one of each line is followed."""
        tripwire, seen = _Tripwire(), Counter[Stack | None]()
        for node in self._nodes:
            key = record.stack if (record := record_of(node)) else None
            seen[key] += 1
            if seen[key] in (1, 4 * _LARGE) and len(seen) <= _MOST_FOLLOWED:
                node.register_prehook(tripwire)
        return tripwire.fate

    def find_store(self) -> None:
        if self.finder and (whole := self.holders[0].collection()):
            self.finder.find(
                whole.variable, _length_of(self.links[0].chain()[len(whole.parts) - 1])
            )


def _inner(some: Iterable[LiveNode]) -> list[LiveNode]:
    return [node for node in some if type(node) is not nodes.ACCUMULATE_GRAD]


def _step_of(node: LiveNode) -> int | None:
    record = record_of(node)
    return record.span.step if record else None


def _length_of(link: Link) -> Callable[[], int]:
    """-1 once the program has let go of it. An attribute is looked up each time, since it may get a new collection."""
    label = link.label if link.access == "attribute" and link.owner else None
    box = [link.owner.value if label and link.owner else link.value]

    def length() -> int:
        if sys.getrefcount(box[0]) <= 2:
            return -1
        found = (
            (item for _, name, item in members.members(box[0], 0) if name == label)
            if label
            else iter(box)
        )
        return members.length(next(found, None))

    return length


def by_variable(
    heap: Heap, finder: StoreFinder, complete: Complete, *, gradients: bool
) -> list[HoldingVariable]:
    """The tensors with a graph, under the variable or the large collection that holds them."""
    links, keepers = list(heap.tensors), dict[str, LiveHoldingVariable]()
    inwards = reversed(heap.frames)
    forward_passes = stacks.stack_of(
        list(dropwhile(lambda frame: not _runs_a_module(frame), inwards))
    )
    if gradients:
        leaves = [link for link in links if link.value.requires_grad and link.value.is_leaf]
        links += [
            Link(leaf.value.grad, "attribute", "grad", leaf)
            for leaf in leaves
            if leaf.value.grad is not None
        ]
    for link in links:
        if link.value.requires_grad and nodes.settled_grad_fn(link.value) is not None:
            holder = _head_of_list(heap.holder(link))
            whole = holder.collection()
            name = (whole if whole and whole.parts[-1].size >= _LARGE else holder).variable
            is_local = holder.frame in forward_passes and not holder.depth
            keeper = keepers.setdefault(
                name, LiveHoldingVariable(name, complete, finder, is_local_to_a_module=is_local)
            )
            keeper.holders.append(holder)
            keeper.links.append(link)
    return [*keepers.values()]


def _runs_a_module(frame: FrameType) -> bool:
    """Whether it is inside the call of a module, or is a module's own forward(), called directly."""
    if any(isinstance(found, weakref.ref) for found in module_calls.running(frame)):
        return True
    code = frame.f_code
    owner = members.frame_variables(frame).get(code.co_varnames[0]) if code.co_argcount else None
    if not members.is_a(owner, torch.nn.Module):
        return False
    forward = inspect.getattr_static(type(owner), "forward")
    return type(forward) is FunctionType and forward.__code__ is code


def by_line(spans: Collection[weakref.ref[Span]], complete: Complete) -> list[HoldingVariable]:
    """`spans` are this watch's: the leaks of an earlier one are still there."""
    keepers: dict[Stack, LiveHoldingVariable] = {}
    for tensor in nodes.python_tensors():
        node = nodes.settled_grad_fn(tensor) if tensor.requires_grad else None
        if node is not None and (record := record_of(node)) and weakref.ref(record.span) in spans:
            keepers.setdefault(record.stack, LiveHoldingVariable("", complete)).links.append(
                Link(tensor, "hidden", "")
            )
    return [*sorted(keepers.values(), key=lambda keeper: -len(keeper.links))[:_LARGE]]


def _head_of_list(holder: Holder) -> Holder:
    """`last` for `last.previous.previous.loss`."""
    labels = [
        part.label if part.access == "attribute" else i for i, part in enumerate(holder.parts)
    ]
    triples = enumerate(zip(labels, labels[1:], labels[2:], strict=False))
    repeat = next((i for i, (a, b, c) in triples if a == b == c), None)
    return holder if repeat is None else Holder(holder.root, holder.parts[:repeat], holder.frame)


def _spent_steps(graph: Graph) -> int:
    def is_spent(node: Node) -> bool:
        return node.has(State.FREED) or (
            node.ran_in is not None and (node.ran_in.accumulates or not node.ran_in.creates)
        )

    return len({node.step for node in graph.nodes if not node.leaf and is_spent(node)})


def _estimate_bytes(taken: Snapshot, sample: list[Node], rounds: int) -> float:
    """Of all rounds. Only the oldest is charged with what they share."""
    oldest = taken.graph.below([min(taken.graph.root_nodes, key=lambda node: node.sequence)])
    oldest_bytes = sum(dict(_storages(taken, oldest)).values())
    later_bytes = sum(dict(_storages(taken, [*oldest, *sample])).values()) - oldest_bytes
    nodes_by_step = Counter(node.step for node in set(sample).difference(oldest) if not node.leaf)
    later_rounds = nodes_by_step.total() / max(nodes_by_step.values()) if nodes_by_step else 1
    return oldest_bytes + later_bytes / later_rounds * (rounds - 1)


def _storages(taken: Snapshot, among: list[Node]) -> Iterator[tuple[int | None, int]]:
    for node in among:
        yield from (
            (s.storage, s.bytes)
            for s in node.saves
            if s.state is not State.FREED and not s.is_parameter
        )
        if node.leaf and not node.leaf.is_parameter:
            yield nodes.storage_of(taken.variable(node))
        elif isinstance(live := taken.live[node.index], nodes.CustomNode):
            yield from (
                nodes.storage_of(value)
                for value in vars(live).values()
                if isinstance(value, torch.Tensor)
            )

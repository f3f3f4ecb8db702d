"""One backward call while it runs. It holds live nodes and frames, and must not outlive it."""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from types import FrameType

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.calls import Request
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Call, Cut
from gradsan.model.graph import State
from gradsan.model.history import History
from gradsan.model.tables import bound_by_line
from gradsan.observe import stacks
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import CUTS, FREED_BY, LAST_RUN, record_of, recorded, step_of

MOST_NODES = 200_000
"""A routine walk of a larger graph would stall the run."""


class Backward:
    numbers: dict[LiveNode, int] = {}  # noqa: RUF012  # never changed, only replaced
    """Each node of the graph with its index, if the graph was walked."""
    cleanup: tuple[Callable[[], None], ...] = ()
    """Run when the call ends, however it does."""
    has_new_bad_loss = False
    """Whether its loss is not finite, and that of the step before was."""
    has_succeeded = False
    threaded = False
    """Whether the nodes of other threads are recorded while it runs."""

    def __init__(self, call: Call, request: Request, frame: FrameType) -> None:
        self.call = call
        self.request = request
        self.frame = frame

    @cached_property
    def frames(self) -> list[FrameType]:
        return stacks.users_frames(self.frame)

    @property
    def roots(self) -> list[LiveNode]:
        return nodes.nodes_of(self.request.outputs)

    def walk(self, history: History) -> None:
        """Adds to the call what its graph tells."""
        self.numbers = nodes.walk(self.roots, MOST_NODES) or {}
        if not self.numbers:
            return
        call = self.call
        call.inputs = frozenset(map(id, self.request.inputs))
        call.depends = _shared(frozenset(map(id, self.leaves)), history)
        call.leaves = call.depends
        if self.request.inputs:
            call.leaves = frozenset(map(id, _leaves_among(self.running)))
        call.flat = frozenset(map(Numbering(history).sequence, nodes.flat_among(self._ops)))

        cuts: set[Cut] = set()
        earlier_calls = set(self._may_have_run(history))
        for node in self._ops:
            metadata = node.metadata
            if CUTS in metadata:
                cuts.update(metadata[CUTS])
            if LAST_RUN in metadata:
                earlier_calls.add(metadata[LAST_RUN])
        call.cuts = frozenset(cuts)
        call.reruns = frozenset(earlier.stack for earlier in earlier_calls)

    def note_freed(self, history: History) -> None:
        """Notes which nodes are freed already. A pass that fails frees more before it raises."""
        freed = filter(_has_freed_save, self.numbers)
        self.call.freed_before = frozenset(map(Numbering(history).sequence, freed))

    def _may_have_run(self, history: History) -> list[Call]:
        """The recent calls that were not walked, and may have run and retained these nodes."""
        unwalked = [call for call in list(history.calls) if call.retains and not call.was_walked]
        if not unwalked or not self._ops:
            return []
        numbering = Numbering(history)
        span, sequence = min((_span_index(node), numbering.sequence(node)) for node in self._ops)
        return [call for call in unwalked if span <= call.index and sequence <= call.top_sequence]

    @cached_property
    def running(self) -> list[LiveNode]:
        """The nodes that the call runs. With `inputs=`, only those on the way to the inputs do."""
        if not self.request.inputs:
            return list(self.numbers)
        consumers: dict[LiveNode, list[LiveNode]] = {}
        for node in self.numbers:
            for other, _ in node.next_functions:
                consumers.setdefault(other, []).append(node)
        inputs = [node for node in nodes.nodes_of(self.request.inputs) if node in self.numbers]
        # grad() only catches the gradients that arrive at its inputs, and does not run their nodes.
        running = dict.fromkeys(inputs if self.call.accumulates else ())
        queue = list(inputs)
        for node in queue:
            for consumer in consumers.get(node, ()):
                if consumer not in running:
                    running[consumer] = None
                    queue.append(consumer)
        return list(running)

    @cached_property
    def _ops(self) -> list[LiveNode]:
        return nodes.without_leaves(self.running)

    @cached_property
    def leaves(self) -> list[torch.Tensor]:
        """To be read only after the walk."""
        return _leaves_among(self.numbers)

    @cached_property
    def filled(self) -> list[torch.Tensor]:
        """The leaves whose .grad the call fills."""
        filled = self.call.leaves or ()
        if filled is self.call.depends:
            return self.leaves
        return [leaf for leaf in self.leaves if id(leaf) in filled]

    @property
    def reached(self) -> list[torch.Tensor]:
        """The leaves whose gradients it fills or returns."""
        if not self.call.inputs:
            return self.filled
        wanted = self.call.inputs.union(self.call.leaves or ())
        return [leaf for leaf in self.leaves if id(leaf) in wanted]

    @property
    def freed(self) -> list[LiveNode]:
        """The nodes whose saves it is known to have freed by now."""
        return self._ops if self.has_succeeded and not self.call.retains else []

    def oldest_step(self) -> int | None:
        """The step that made the first node of its graph, given that one thread made them all."""
        oldest = min(nodes.without_leaves(self.numbers), key=nodes.sequence, default=None)
        return None if oldest is None else step_of(oldest)

    def mark(self, history: History, released: set[LiveNode]) -> None:
        """Notes on each node that the call has run it.

        `released` are the nodes that `keep=` has freed, though the call retains its graph.
        """
        call = self.call
        as_if_freeing = dataclasses.replace(call, retains=False)
        newly_marked = []
        for node in self.running:
            metadata = node.metadata
            metadata[LAST_RUN] = call
            was_freed = FREED_BY in metadata and not metadata[FREED_BY].retains
            if was_freed and type(node) is not ACCUMULATE_GRAD:
                continue
            metadata[FREED_BY] = as_if_freeing if node in released else call
            newly_marked.append(metadata)
        if call.retains:
            return
        bound_by_line(history.freers)
        for record in recorded(newly_marked):
            if record.stack:
                history.freers[record.stack[0]] = call.stack


def _leaves_among(some: Iterable[LiveNode]) -> list[torch.Tensor]:
    return [node.variable for node in some if type(node) is ACCUMULATE_GRAD]


def _has_freed_save(node: LiveNode) -> bool:
    if not saves.may_save(type(node)):
        return False
    return any(save.state is State.FREED for save, _ in saves.read(node))


def _span_index(node: LiveNode) -> int:
    record = record_of(node)
    return record.span.index if record else -1


def _shared(leaves: frozenset[int], history: History) -> frozenset[int]:
    """An equal set of a recent call, if there is one. Each set costs 100 bytes a leaf."""
    for call in reversed(history.calls):
        if call.depends == leaves:
            return call.depends
    return leaves

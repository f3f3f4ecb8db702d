"""One backward call while it runs. It holds live nodes and frames, so it must not outlive the call."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from types import FrameType

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.calls import Request
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Call
from gradsan.model.graph import State
from gradsan.model.history import History
from gradsan.observe import stacks
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import CUTS, FREED_BY, LAST_RUN, record_of, recorded

MOST_NODES = 200_000
"""A routine walk of a larger graph would stall the run."""
_MANY_LEAVES, _RECENT_CALLS = 100, 256


class Backward:
    numbers: dict[LiveNode, int] = {}  # noqa: RUF012  # never changed, only replaced
    """The whole graph, if it was walked."""
    cleanup: tuple[Callable[[], None], ...] = ()
    """Run when the call ends, however it does."""
    has_new_bad_loss = False
    """Whether its loss is not finite, and that of the step before was."""
    has_succeeded = False
    threaded = False
    """Whether the nodes of other threads are recorded while it runs."""

    def __init__(self, call: Call, request: Request, frame: FrameType) -> None:
        self.call, self.request, self.frame = call, request, frame

    @cached_property
    def frames(self) -> list[FrameType]:
        return stacks.users_frames(self.frame)

    @property
    def roots(self) -> list[LiveNode]:
        return [node for node in map(nodes.node_of, self.request.outputs) if node is not None]

    def walk(self, history: History) -> None:
        """Adds to the call what its graph tells."""
        call, self.numbers = self.call, nodes.walk(self.roots, MOST_NODES) or {}
        if not self.numbers:
            return
        call.inputs = frozenset(map(id, self.request.inputs))
        call.depends = call.leaves = _shared(frozenset(map(id, self.leaves)), history)
        if self.request.inputs:
            call.leaves = frozenset(
                id(node.variable) for node in self.running if type(node) is ACCUMULATE_GRAD
            )
        call.flat = frozenset(map(Numbering(history).sequence, nodes.flat_among(self._ops)))
        marked = [node.metadata for node in self._ops]
        call.cuts = frozenset(
            cut for metadata in marked if CUTS in metadata for cut in metadata[CUTS]
        )
        earlier = {metadata[LAST_RUN] for metadata in marked if LAST_RUN in metadata}
        call.reruns = frozenset(other.stack for other in (*earlier, *self._may_have_run(history)))

    def note_freed(self, history: History) -> None:
        """A pass that fails has freed nodes of its own, which cannot be told from the others afterwards."""
        saving = (node for node in self.numbers if saves.may_save(type(node)))
        freed = (
            node
            for node in saving
            if any(save.state is State.FREED for save, _ in saves.read(node))
        )
        self.call.freed_before = frozenset(map(Numbering(history).sequence, freed))

    def _may_have_run(self, history: History) -> Iterator[Call]:
        """The recent calls that retained a graph which was not walked, and came after one of these nodes."""
        recent = list(islice(reversed(history.calls), 64))
        if unwalked := [call for call in recent if call.retains and not call.was_walked]:
            numbering = Numbering(history)
            ages = [
                (r.span.index if (r := record_of(node)) else -1, numbering.sequence(node))
                for node in self._ops
            ]
            born, sequence = min(ages, default=(self.call.index + 1, 0))
            yield from (
                call for call in unwalked if born <= call.index and sequence <= call.top_sequence
            )

    @cached_property
    def running(self) -> list[LiveNode]:
        """The nodes that the call runs."""
        if not self.request.inputs:
            return list(self.numbers)
        consumers: dict[LiveNode, list[LiveNode]] = {}
        for node in self.numbers:
            for other, _ in node.next_functions:
                consumers.setdefault(other, []).append(node)
        wanted = [node for node in map(nodes.node_of, self.request.inputs) if node in self.numbers]
        found = (
            wanted
            if self.call.accumulates
            else [user for node in wanted for user in consumers.get(node, ())]
        )
        seen = set(found)
        for node in found:
            fresh = [user for user in consumers.get(node, ()) if user not in seen]
            seen.update(fresh)
            found += fresh
        return list(dict.fromkeys(found))

    @cached_property
    def _ops(self) -> list[LiveNode]:
        """The nodes that the call runs, but for those of leaves."""
        return [node for node in self.running if type(node) is not ACCUMULATE_GRAD]

    @cached_property
    def filled(self) -> list[torch.Tensor]:
        """The leaves whose nodes the call runs."""
        filled = self.call.leaves or ()
        return (
            self.leaves
            if filled is self.call.depends
            else [leaf for leaf in self.leaves if id(leaf) in filled]
        )

    @property
    def reached(self) -> list[torch.Tensor]:
        """Those, and the leaves whose gradients it returns."""
        if not self.call.inputs:
            return self.filled
        wanted = self.call.inputs.union(self.call.leaves or ())
        return [leaf for leaf in self.leaves if id(leaf) in wanted]

    @property
    def freed(self) -> list[LiveNode]:
        """The nodes whose saves it is known to have freed by now."""
        return self._ops if self.has_succeeded and not self.call.retains else []

    def oldest_step(self) -> int | None:
        """The step that made the first node of its graph, if one thread has made them all. None if it is unknown."""
        inner = (node for node in self.numbers if type(node) is not ACCUMULATE_GRAD)
        oldest = min(inner, key=nodes.sequence, default=None)
        record = None if oldest is None else record_of(oldest)
        return record.span.step if record else None

    @cached_property
    def leaves(self) -> list[torch.Tensor]:
        """To be read only after the walk."""
        return [node.variable for node in self.numbers if type(node) is ACCUMULATE_GRAD]

    def mark(self, history: History, released: set[LiveNode]) -> None:
        """Notes on each node that the call has run it. `released` were freed though the call retains its graph."""
        call, freed = self.call, []
        freeing = dataclasses.replace(call, retains=False)
        for node in self.running:
            metadata = node.metadata
            metadata[LAST_RUN] = call
            if (
                FREED_BY not in metadata
                or metadata[FREED_BY].retains
                or type(node) is ACCUMULATE_GRAD
            ):
                metadata[FREED_BY] = freeing if node in released else call
                freed.append(metadata)
        if not call.retains:
            history.freers.update(
                {record.stack[0]: call.stack for record in recorded(freed) if record.stack}
            )


def _shared(leaves: frozenset[int], history: History) -> frozenset[int]:
    """An equal set of a recent call, if there is one. The history keeps them all, at 100 bytes a leaf."""
    recent = islice(reversed(history.calls), _RECENT_CALLS if len(leaves) > _MANY_LEAVES else 0)
    return next((call.depends for call in recent if call.depends == leaves), leaves)

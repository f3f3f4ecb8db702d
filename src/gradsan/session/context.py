"""The answers to a detector's questions. One is made for each hook, since it holds the user's objects."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from types import FrameType

import torch

from gradsan._torch import nodes
from gradsan.kinds.interface import Ending
from gradsan.model.codec import encode
from gradsan.model.finding import Finding
from gradsan.model.held import HoldingVariable
from gradsan.model.leaves import Gradient, LeafState, Place, Reply, StaleNodes
from gradsan.model.ranks import RankLog
from gradsan.model.scene import Scene
from gradsan.observe import stacks
from gradsan.observe.graph import held_graphs, records, snapshot, workers
from gradsan.observe.graph.backward import Backward
from gradsan.observe.graph.snapshot import Snapshot
from gradsan.observe.heap import all_models, holders, members
from gradsan.observe.heap.places import Places
from gradsan.observe.heap.stores import StoreFinder
from gradsan.observe.recorder import Recorder
from gradsan.observe.weights.audit import Auditor
from gradsan.observe.weights.reruns import Reruns
from gradsan.session.findings import FindingLog


@dataclass
class Instruments:
    """What lasts from one hook to the next."""

    recorder: Recorder
    log: FindingLog
    auditor: Auditor
    reruns: Reruns
    stores: StoreFinder


class LiveContext:
    """See gradsan.kinds.Context."""

    def __init__(
        self, instruments: Instruments, backward: Backward | None, frame: FrameType | None = None
    ) -> None:
        self._instruments, self._backward, self._frame = instruments, backward, frame
        self._sampler, self.history = instruments.recorder.sampler, instruments.recorder.history
        self.ending: Ending | None = None
        self._is_named = False
        self._leaves: dict[bool, dict[int, LeafState]] = {}
        records.inferred.clear()

    @cached_property
    def frames(self) -> list[FrameType]:
        return self._backward.frames if self._backward else stacks.users_frames(self._frame)

    @cached_property
    def heap(self) -> holders.Heap:
        return holders.search(self.frames, holders.FULL, libraries=True)

    @cached_property
    def near_heap(self) -> holders.Heap:
        return holders.search(self.frames, holders.TICK)

    @property
    def backward(self) -> Backward:
        if self._backward is None:
            raise RuntimeError("no backward call is under way in this hook")
        return self._backward

    @cached_property
    def snapshot(self) -> Snapshot:
        backward = self.backward
        return snapshot.take(
            backward.request.outputs, walked=backward.numbers, freed=backward.freed
        )

    @cached_property
    def _scene(self) -> Scene:
        inputs = (
            self.snapshot.find(self.backward.request.inputs)
            if self.backward.request.inputs
            else None
        )
        return Scene(
            self.snapshot.graph,
            self.backward.call,
            self.history,
            inputs,
            self._complete(self.snapshot),
        )

    def _complete(self, taken: Snapshot, *, wait: bool = False) -> dict[int, frozenset[int]]:
        """Adds what only the recorder knows to a snapshot, and gives the optimizers of each parameter."""
        owners = self._owners
        steps = {call.index: call.step for call in self.history.calls}
        for node in taken.graph.nodes:
            if node.leaf:
                node.leaf = self._instruments.auditor.describe(
                    taken.variable(node), owners, wait=wait
                )
            elif node.step is None and 0 <= node.born < self.history.begun:  # its span has died
                node.step = steps.get(node.born)
        workers.attribute(taken.graph, self.history)
        return owners

    def scene(self, *, named: bool = True) -> Scene:
        scene = self._scene
        if named and not self._is_named:
            self._is_named = True
            self._complete(self.snapshot, wait=True)
            self.snapshot.name_from(self.heap)
            scene.search_gave_up, scene.attached = (
                self.heap.gave_up,
                snapshot.attached_identifiers(self.heap),
            )
        return scene

    def oldest_step(self) -> int | None:
        is_one_count = (
            self._sampler.threads.is_single and not self._sampler.threads.device_made_nodes
        )
        return self.backward.oldest_step() if is_one_count else None

    @property
    def filled(self) -> list[torch.Tensor]:
        return self._backward.filled if self._backward and self._backward.call.leaves else []

    @cached_property
    def _owners(self) -> dict[int, frozenset[int]]:
        return self._instruments.recorder.optimizers.owners()

    @cached_property
    def _tensors(self) -> dict[int, torch.Tensor]:
        """Those that optimizers hold, and those that the call fills."""
        tensors = self._instruments.recorder.optimizers.parameters()
        tensors.update(zip(map(id, self.filled), self.filled, strict=True))
        return tensors

    def _with_readable_grad(self, leaves: Collection[int]) -> list[torch.Tensor]:
        if not self._sampler.threads.is_single:
            return []
        return [one for key, one in self._tensors.items() if key in leaves and one.is_leaf]

    def leaves(self, *, wait: bool = False) -> dict[int, LeafState]:
        if wait not in self._leaves:
            self._leaves[wait] = self._instruments.auditor.states(
                self._tensors, self._owners, wait=wait
            )
        return self._leaves[wait]

    def gradients(self) -> dict[int, Gradient]:
        owners, nobody = self._owners, frozenset[int]()
        return {
            key: Gradient(owners.get(key, nobody), stamp) for key, stamp in self.stamps().items()
        }

    def stamps(self) -> dict[int, tuple[int, int] | None]:
        if not self._sampler.threads.is_single:
            return {}
        return self._instruments.recorder.gradients.stamps(self._tensors.values())

    def owners(self) -> dict[int, frozenset[int]]:
        return self._owners

    def has_gradient(self, leaves: Collection[int]) -> Reply:
        return self._instruments.recorder.gradients.is_nonzero(
            self._with_readable_grad(leaves), unreadable=False
        )

    def gradient_norm(self, leaves: Collection[int]) -> float | None:
        return self._instruments.recorder.gradients.norm(self._with_readable_grad(leaves))

    @cached_property
    def _places(self) -> Places:
        return Places(self.heap)

    def places(self, leaves: set[int]) -> dict[int, Place]:
        found = self._places.of(leaves)
        if self.heap.gave_up and len(found) < len(leaves):
            return all_models.places(leaves) | found
        return found

    def search_gave_up(self) -> bool:
        return self.heap.gave_up

    def stale_nodes(self) -> list[StaleNodes]:
        return self._instruments.reruns.stale(self.backward)

    def live_steps(self, more_than: int = 0) -> int:
        spans = self._instruments.recorder.nodes.live_spans
        return (
            len({span.step for one in list(spans) if (span := one())})
            if len(spans) > more_than
            else 0
        )

    def holding_variables(self, *, thorough: bool) -> list[HoldingVariable]:
        heap = self.heap if thorough else self.near_heap
        has_gradients = self._sampler.threads.is_single and any(
            c.creates and c.accumulates for c in self.history.calls
        )
        return held_graphs.by_variable(
            heap, self._instruments.stores, self._complete, gradients=has_gradients
        )

    def unnamed_holding_variables(self) -> list[HoldingVariable]:
        return held_graphs.by_line(self._instruments.recorder.nodes.live_spans, self._complete)

    def has_custom_functions(self) -> bool:
        return nodes.has_foreign_functions()

    def in_eval_mode(self) -> bool:
        modes = [
            members.attributes(link.value).get("training")
            for link in self.near_heap.instances(torch.nn.Module)
        ]
        return modes.count(False) > modes.count(True) * 4

    def user_asked_to_retain(self) -> bool:
        return members.users_keywords(self.backward.frame).get("retain_graph") is True

    def findings(self) -> list[Finding]:
        return self._instruments.log.findings()

    def causes(self) -> set[str]:
        log = self._instruments.log
        return {*log.certain, *log.provisional, *log.silenced}

    def share(self, log: RankLog) -> None:
        self._instruments.log.publish("checksums", log=encode(log))

    def walk_in(self, step: int) -> None:
        self._sampler.schedule.walk_in(step)

    def trace_next(self) -> None:
        self._sampler.schedule.trace_after(self.history.step)

    def follow(self, leaves: frozenset[int]) -> None:
        self._instruments.recorder.tracer.ops.followed = leaves
        if leaves:
            self.trace_next()

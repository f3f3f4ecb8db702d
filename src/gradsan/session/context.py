"""The answers to a detector's questions.

A context holds the user's frames and tensors, so one is made for each hook and dies with it.
"""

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
from gradsan.observe.weights.reruns import Reruns
from gradsan.observe.weights.states import LeafStates, Owners
from gradsan.session.findings import FindingLog

_EVAL_MAJORITY = 4
"""A program is in eval mode if so many times more of its modules are than are not."""


@dataclass
class Instruments:
    """What lasts from one hook to the next."""

    recorder: Recorder
    log: FindingLog
    leaf_states: LeafStates
    reruns: Reruns
    stores: StoreFinder


class LiveContext:
    """See gradsan.kinds.Context."""

    def __init__(
        self, instruments: Instruments, backward: Backward | None, frame: FrameType | None = None
    ) -> None:
        self._instruments = instruments
        self._recorder = instruments.recorder
        self._sampler = instruments.recorder.sampler
        self._backward = backward
        self._frame = frame
        self.history = instruments.recorder.history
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
        inputs = None
        if self.backward.request.inputs:
            inputs = self.snapshot.find(self.backward.request.inputs)
        owners = self._complete(self.snapshot)
        return Scene(self.snapshot.graph, self.backward.call, self.history, inputs, owners)

    def _complete(self, taken: Snapshot, *, wait: bool = False) -> Owners:
        """Adds to a snapshot what only the recorder knows. Gives the optimizers of each leaf."""
        owners = self._owners
        leaf_states = self._instruments.leaf_states
        steps = {call.index: call.step for call in self.history.calls}
        for node in taken.graph.nodes:
            if node.leaf:
                node.leaf = leaf_states.for_graph(taken.variable(node), owners, wait=wait)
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
            scene.search_gave_up = self.heap.gave_up
            scene.attached = snapshot.attached_identifiers(self.heap)
        return scene

    def oldest_step(self) -> int | None:
        threads = self._sampler.threads
        if not threads.is_single or threads.device_made_nodes:
            return None  # each thread numbers its own nodes, so the numbers do not tell their age
        return self.backward.oldest_step()

    @property
    def filled(self) -> list[torch.Tensor]:
        if self._backward is None or not self._backward.call.leaves:
            return []
        return self._backward.filled

    @cached_property
    def _owners(self) -> Owners:
        return self._recorder.optimizers.owners()

    @cached_property
    def _tensors(self) -> dict[int, torch.Tensor]:
        """The leaves that optimizers hold, and those that the call fills."""
        tensors = self._recorder.optimizers.parameters()
        tensors.update(zip(map(id, self.filled), self.filled, strict=True))
        return tensors

    def _with_readable_grad(self, leaves: Collection[int]) -> list[torch.Tensor]:
        if not self._sampler.threads.is_single:
            return []
        wanted = [tensor for key, tensor in self._tensors.items() if key in leaves]
        return [tensor for tensor in wanted if tensor.is_leaf]

    def leaves(self, *, wait: bool = False) -> dict[int, LeafState]:
        if wait not in self._leaves:
            leaf_states = self._instruments.leaf_states
            self._leaves[wait] = leaf_states.of(self._tensors, self._owners, wait=wait)
        return self._leaves[wait]

    def gradients(self) -> dict[int, Gradient]:
        gradients = {}
        for leaf, stamp in self.stamps().items():
            gradients[leaf] = Gradient(self._owners.get(leaf, frozenset()), stamp)
        return gradients

    def stamps(self) -> dict[int, tuple[int, int] | None]:
        if not self._sampler.threads.is_single:
            return {}
        return self._recorder.gradients.stamps(self._tensors.values())

    def owners(self) -> Owners:
        return self._owners

    def has_gradient(self, leaves: Collection[int]) -> Reply:
        tensors = self._with_readable_grad(leaves)
        return self._recorder.gradients.is_nonzero(tensors, unreadable=False)

    def gradient_norm(self, leaves: Collection[int]) -> float | None:
        return self._recorder.gradients.norm(self._with_readable_grad(leaves))

    @cached_property
    def _places(self) -> Places:
        return Places(self.heap)

    def places(self, leaves: set[int]) -> dict[int, Place]:
        places = self._places.of(leaves)
        if self.heap.gave_up and len(places) < len(leaves):
            return all_models.places(leaves) | places
        return places

    def search_gave_up(self) -> bool:
        return self.heap.gave_up

    def stale_nodes(self) -> list[StaleNodes]:
        return self._instruments.reruns.stale(self.backward)

    def live_steps(self, more_than: int = 0) -> int:
        references = self._recorder.nodes.live_spans
        if len(references) <= more_than:
            return 0
        spans = [reference() for reference in list(references)]
        return len({span.step for span in spans if span})

    def holding_variables(self, *, thorough: bool) -> list[HoldingVariable]:
        heap = self.heap if thorough else self.near_heap
        return held_graphs.by_variable(
            heap, self._instruments.stores, self._complete, gradients=self._grads_may_hold_graphs()
        )

    def _grads_may_hold_graphs(self) -> bool:
        """They do after backward(create_graph=True). With several threads they must not be read."""
        if not self._sampler.threads.is_single:
            return False
        return any(call.creates and call.accumulates for call in self.history.calls)

    def unnamed_holding_variables(self) -> list[HoldingVariable]:
        return held_graphs.by_line(self._recorder.nodes.live_spans, self._complete)

    def has_custom_functions(self) -> bool:
        return nodes.has_foreign_functions()

    def in_eval_mode(self) -> bool:
        links = self.near_heap.instances(torch.nn.Module)
        is_training = [members.attributes(link.value).get("training") for link in links]
        return is_training.count(False) > _EVAL_MAJORITY * is_training.count(True)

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
        self._recorder.tracer.ops.followed = leaves
        if leaves:
            self.trace_next()

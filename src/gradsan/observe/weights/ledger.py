"""The one observer of gradients. It keeps the ledger, and answers every question about a leaf's .grad."""

import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradsan._torch import nodes, replicas, scaling
from gradsan._torch.optimizers import parameters_of
from gradsan.model.events import Call, Replica
from gradsan.model.history import History
from gradsan.model.ledger import Entry
from gradsan.observe import stacks
from gradsan.observe.device import YES, Answer
from gradsan.observe.sampler import Sampler
from gradsan.observe.weights import fingerprints

Stamp = tuple[int, int]
_MOST_GRADIENTS = 100_000


class GradientWatch:
    def __init__(self, history: History, sampler: Sampler) -> None:
        self._history = history
        self._sampler = sampler
        self.before_step: list[Callable[[Optimizer], None]] = []
        """They are called before a step that has no closure, if the last backward call was walked."""
        self.after_step: list[Callable[[], None]] = []
        self._scaler: weakref.ref[GradScaler] | None = None
        self._scaled_call = -1
        self._at_step: dict[int, Stamp | None] = {}
        """The gradients that the step under way was given. It may clear them before it returns."""
        self._closure_runs = False
        self._owners: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}
        """By the id of its memory, the leaf that each gradient which was read belongs to."""
        self._sees_sums = False

    def install(self, undo: ExitStack) -> None:
        scaling.observe(self._note_scaling, undo)

    def record(self, entry: Entry, leaves: Iterable[int]) -> None:
        self._history.ledger.record(entry, leaves, self._history.begun)

    @property
    def scaler(self) -> GradScaler | None:
        """The last one that scaled a loss."""
        return self._scaler() if self._scaler else None

    def _note_scaling(self, scaler: GradScaler) -> None:
        self._scaler = weakref.ref(scaler)
        self._scaled_call = self._history.begun

    def was_scaled(self, call: Call) -> bool:
        """For the latest call, even if it was only logged."""
        return self._scaled_call >= call.index

    def scale_has_collapsed(self, *, wait: bool = False) -> Answer:
        scaler = self.scaler
        return Answer(scaler is not None and scaling.has_collapsed(scaler), wait=wait)

    def call_begins(self, call: Call) -> None:
        call.is_scaled = call.index == self._scaled_call
        self._at_step.clear()

    def call_ends(self, call: Call, filled: list[torch.Tensor]) -> None:
        """For a call that was walked."""
        if not call.accumulates:
            return
        self.record("filled", map(id, filled))
        if call.is_scaled:
            self.record("scaled", map(id, filled))
        if self._closure_runs:
            self._at_step = self.stamps(filled)

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        self._closure_runs = has_closure
        calls = self._history.calls
        if has_closure or not (calls and calls[-1].was_walked):
            return
        with nodes.unobserved():
            self._at_step |= self.stamps(parameters_of(optimizer))
        if (
            calls[-1].is_scaled
            and (scaler := self.scaler)
            and scaling.has_unscaled(scaler, optimizer)
        ):
            self.record("unscaled", map(id, parameters_of(optimizer)))
        for listener in self.before_step:
            listener(optimizer)

    def step_ends(self) -> None:
        self._closure_runs = False
        self.record("applied", [leaf for leaf, stamp in self._at_step.items() if stamp])
        self._at_step.clear()
        for listener in self.after_step:
            listener()

    def note_read(self, leaf: torch.Tensor, gradient: Any, frame: FrameType) -> bool:
        """For a traced read of .grad. Gives whether the reader is outside PyTorch."""
        reader = frame.f_globals.get("__name__", "")
        if reader.startswith("torch.nn."):  # clipping or moving a gradient is no use of it
            return False
        self.record("read", [id(leaf)])
        if reader.startswith("torch."):
            return False
        if stacks.is_users_frame(frame):
            self.record("inspected", [id(leaf)])
        memory = nodes.memory_of(gradient) if type(gradient) is torch.Tensor else None
        if memory is not None:
            if len(self._owners) > _MOST_GRADIENTS:
                self._owners.clear()
            self._owners[id(memory)] = weakref.ref(memory), id(leaf)
        return True

    def leaf_of(self, tensor: torch.Tensor) -> int | None:
        """The leaf, if the tensor is its gradient, or a view of that."""
        memory = nodes.memory_of(tensor)
        known = self._owners.get(id(memory))
        return known[1] if known and known[0]() is memory else None

    def note_replica(self, replica: Replica, undo: ExitStack) -> None:
        if replica.ranks > 1 and not self._sees_sums:
            self._sees_sums = True
            replicas.observe_collective("allreduce", self._note_sum, undo)

    def _note_sum(self, tensor: object) -> None:
        """A program that averages gradients or weights itself may copy them first, so they are known by their size."""
        with nodes.hidden_from_modes():
            size = tensor.numel() if isinstance(tensor, torch.Tensor) else 0
        for replica in self._history.replicas:
            if size in replica.sizes and self._history.begun > self._history.ledger.last(
                "reduced", replica.names
            ):
                self.record("reduced", replica.names)

    def of(self, leaf: torch.Tensor) -> torch.Tensor | None:
        """None also if it must not be read: reading .grad while another thread sets it crashes."""
        return leaf.grad if leaf.is_leaf and self._sampler.threads.is_single else None

    def stamps(self, leaves: Iterable[torch.Tensor]) -> dict[int, Stamp | None]:
        """By the id of each leaf. A gradient that the step under way has cleared keeps the stamp that it had."""
        if not self._sampler.threads.is_single:
            return {id(leaf): self._at_step.get(id(leaf)) for leaf in leaves}
        found = nodes.gradient_stamps(leaves)
        if self._at_step:
            found |= {
                leaf: self._at_step.get(leaf) for leaf, stamp in found.items() if stamp is None
            }
        return found

    def norm(self, leaves: Iterable[torch.Tensor]) -> float | None:
        """Of all their gradients together. None if reading it would wait for a GPU."""
        gradients = [gradient for gradient in map(self.of, leaves) if gradient is not None]
        if not gradients or not all(nodes.has_plain_data(one) and one.is_cpu for one in gradients):
            return None
        return math.hypot(*(float(torch.linalg.vector_norm(one.detach())) for one in gradients))

    def is_nonzero(
        self, leaves: Iterable[torch.Tensor], *, unreadable: bool, wait: bool = False
    ) -> Answer:
        """Whether any of their gradients has an element that is not zero. `unreadable` stands for a sparse one."""
        flags: list[torch.Tensor] = []
        for gradient in map(self.of, leaves):
            if gradient is not None and fingerprints.is_surely_nonzero(gradient):
                return YES
            values = nodes.local_values(gradient)
            if values is None and gradient is not None and unreadable:
                return YES
            if values is not None and (not flags or values.device == flags[0].device):
                flags.append(values.any())
        if len(flags) > 1:
            return Answer(torch.stack(flags).any(), wait=wait)
        return Answer(flags[0] if flags else False, wait=wait)

"""The one observer of gradients. It keeps the ledger, and answers all questions about .grad."""

import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradsan._torch import hiding, replicas, scaling, tensor_info
from gradsan._torch.optimizers import parameters_of
from gradsan.model.events import Call, Replica
from gradsan.model.history import History
from gradsan.model.ledger import Entry
from gradsan.model.tables import bound_by_tensor
from gradsan.observe import stacks
from gradsan.observe.device import NO, YES, Answer
from gradsan.observe.threads import TrainingThreads
from gradsan.observe.weights import fingerprints

Stamp = tuple[int, int]
"""The id and the version of a gradient. If both are as they were, so is the gradient."""


class GradientWatch:
    def __init__(self, history: History, threads: TrainingThreads) -> None:
        self._history = history
        self._threads = threads
        self.before_step: list[Callable[[Optimizer], None]] = []
        """Called before a step that has no closure, if the last backward call was walked."""
        self.after_step: list[Callable[[], None]] = []
        self._scaler: weakref.ref[GradScaler] | None = None
        self._scaled_call = -1
        """The index of the backward call whose loss was last scaled."""
        self._at_step: dict[int, Stamp | None] = {}
        """The gradients that the running step was given. It may clear them before it returns."""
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
        with hiding.unobserved():
            self._at_step |= self.stamps(parameters_of(optimizer))
        scaler = self.scaler
        if calls[-1].is_scaled and scaler and scaling.has_unscaled(scaler, optimizer):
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
        if type(gradient) is torch.Tensor:
            self._remember_owner(gradient, leaf)
        return True

    def _remember_owner(self, gradient: torch.Tensor, leaf: torch.Tensor) -> None:
        memory = tensor_info.memory_of(gradient)
        if memory is None:
            return
        bound_by_tensor(self._owners)
        self._owners[id(memory)] = weakref.ref(memory), id(leaf)

    def leaf_of(self, tensor: torch.Tensor) -> int | None:
        """The leaf, if the tensor is its gradient, or a view of that."""
        memory = tensor_info.memory_of(tensor)
        known = self._owners.get(id(memory))
        if known is None:
            return None
        reference, leaf = known
        return leaf if reference() is memory else None

    def note_replica(self, replica: Replica, undo: ExitStack) -> None:
        if replica.ranks > 1 and not self._sees_sums:
            self._sees_sums = True
            replicas.observe_collective("allreduce", self._note_sum, undo)

    def _note_sum(self, tensor: object) -> None:
        """For an all-reduce. A program may copy its gradients first, so only their size tells."""
        with hiding.hidden_from_modes():
            size = tensor.numel() if isinstance(tensor, torch.Tensor) else 0
        for replica in self._history.replicas:
            if size not in replica.sizes:
                continue
            if self._history.ledger.last("reduced", replica.names) < self._history.begun:
                self.record("reduced", replica.names)

    def of(self, leaf: torch.Tensor) -> torch.Tensor | None:
        """None also if it must not be read: reading .grad while another thread sets it crashes."""
        return leaf.grad if leaf.is_leaf and self._threads.is_single else None

    def stamps(self, leaves: Iterable[torch.Tensor]) -> dict[int, Stamp | None]:
        """By the id of each leaf. A gradient that the running step has cleared keeps its stamp."""
        stamps: dict[int, Stamp | None]
        if self._threads.is_single:
            stamps = tensor_info.gradient_stamps(leaves)
        else:
            stamps = dict.fromkeys(map(id, leaves))
        if self._at_step:
            for leaf, stamp in stamps.items():
                if stamp is None:
                    stamps[leaf] = self._at_step.get(leaf)
        return stamps

    def norm(self, leaves: Iterable[torch.Tensor]) -> float | None:
        """Of all their gradients together. None if reading it would wait for a GPU."""
        norms = []
        for gradient in map(self.of, leaves):
            if gradient is None:
                continue
            if not (tensor_info.has_plain_data(gradient) and gradient.is_cpu):
                return None
            norms.append(float(torch.linalg.vector_norm(gradient.detach())))
        return math.hypot(*norms) if norms else None

    def is_nonzero(
        self, leaves: Iterable[torch.Tensor], *, unreadable: bool, wait: bool = False
    ) -> Answer:
        """Whether any of their gradients has an element that is not zero.

        `unreadable` is the answer for a gradient whose values cannot be read, such as a sparse one.
        """
        flags: list[torch.Tensor] = []
        for gradient in map(self.of, leaves):
            if gradient is None:
                continue
            if fingerprints.is_surely_nonzero(gradient):
                return YES
            values = tensor_info.local_values(gradient)
            if values is None:
                if unreadable:
                    return YES
            elif not flags or values.device == flags[0].device:
                flags.append(values.any())
        if not flags:
            return NO
        flag = flags[0] if len(flags) == 1 else torch.stack(flags).any()
        return Answer(flag, wait=wait)

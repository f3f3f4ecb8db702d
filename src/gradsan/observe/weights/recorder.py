"""Records new parameters, DDP wrappers, optimizers and their steps, as PyTorch tells of them.

No callback may raise into the user's program, so each catches its own faults and gives up.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from gradsan._torch import compiler, hiding, module_calls, replicas
from gradsan._torch.nodes import next_sequence
from gradsan.model.events import Replica
from gradsan.observe import stacks
from gradsan.observe.sampler import BATCH

if TYPE_CHECKING:
    from gradsan.observe.recorder import Recorder

_MOST_REPLICAS = 16
_MOST_LOG_ENTRIES = 4 * BATCH
"""Optimizers may go on stepping with no backward call, which would never end the batch."""


class WeightRecorder:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self.wants_step_begins = True
        """False while backward calls are only logged, so that a step costs one callback."""
        self.on_replica: list[Callable[[], None]] = []

    def parameter_made(self, parameter: torch.Tensor, data: Any, frame: FrameType) -> None:
        recorder = self._recorder
        try:
            if not recorder.active or compiler.is_tracing():
                return
            with recorder.lock, hiding.hidden_from_modes():
                recorder.listener.event(recorder.optimizers.note_parameter(parameter, frame))
                recorder.tracer.note_parameter(parameter, data, frame)
            recorder.sampler.note_change(recorder.history.step)
        except Exception:
            recorder.give_up()

    def wrapped_in_ddp(self, wrapper: torch.nn.Module, frame: FrameType) -> None:
        recorder = self._recorder
        try:
            if not recorder.active:
                return
            replica = _replica_of(wrapper, frame)
            with recorder.lock:
                recorder.gradients.note_replica(replica, recorder.undo)
                del recorder.history.replicas[:-_MOST_REPLICAS]
                recorder.history.replicas.append(replica)
            for listener in self.on_replica:
                listener()
        except Exception:
            recorder.give_up()

    def optimizer_built(self, optimizer: Optimizer) -> None:
        recorder = self._recorder
        try:
            if not recorder.active:
                return
            recorder.catch_up()
            with recorder.lock, hiding.unobserved():
                recorder.optimizers.note_group(optimizer, sys._getframe(1))  # noqa: SLF001
            recorder.sampler.note_change(recorder.history.step)
            if not recorder.history.begun:
                recorder.tracer.begin_anew()
        except Exception:
            recorder.give_up()

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        recorder = self._recorder
        try:
            if not has_closure:
                recorder.tracer.step_begins()
            if recorder.active:
                with recorder.lock:
                    recorder.gradients.step_begins(optimizer, has_closure=has_closure)
        except Exception:
            recorder.give_up()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        recorder = self._recorder
        try:
            if self.wants_step_begins:
                recorder.tracer.step_ends()
            if not recorder.active:
                return
            hook_caller = sys._getframe(2)  # noqa: SLF001  # PyTorch's wrapper around step()
            frame = hook_caller.f_back or hook_caller
            if not stacks.users_files.get(frame.f_code.co_filename):
                frame = _users_or_outermost(frame)
            number = recorder.optimizers.number(optimizer)
            log = recorder.log
            begun = recorder.history.begun
            log.entries.append(
                (log.add_update, number, frame.f_code, frame.f_lasti, next_sequence(), begun)
            )
            if not recorder.sampler.calls_to_log or len(log.entries) > _MOST_LOG_ENTRIES:
                recorder.catch_up()
            if self.wants_step_begins:
                with recorder.lock:
                    recorder.gradients.step_ends()
        except Exception:
            recorder.give_up()


def _replica_of(wrapper: torch.nn.Module, frame: FrameType) -> Replica:
    with hiding.hidden_from_modes():
        stack, _ = stacks.caller(frame)
        replica = Replica(id(wrapper), stack, *replicas.describe(wrapper))
        replica.sizes = replicas.sizes_of(wrapper)
        replica.group = replicas.group_of(wrapper)
        replica.methods = module_calls.methods_of(wrapper.get_submodule("module"))
    return replica


def _users_or_outermost(frame: FrameType) -> FrameType:
    while not stacks.is_users_frame(frame) and frame.f_back is not None:
        frame = frame.f_back
    return frame

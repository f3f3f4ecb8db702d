"""What each optimizer step adds to an update: the gradients it gets, and the weights it leaves."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.optim import Optimizer

from gradsan._torch import compiler, optimizers, scaling, tensor_info
from gradsan._torch.optimizers import parameters_of
from gradsan.compare.recording import executions
from gradsan.compare.recording.updates import Updates


class OptimizerSteps:
    wants_step_begins = True

    def __init__(self, updates: Updates) -> None:
        self._updates = updates
        self._tracer = updates.tracer
        self._weights = updates.weights
        self._depth = 0
        self._awaits_closure = False

    def install(self, undo: ExitStack) -> None:
        compiler.hide(OptimizerSteps._closure_ends)
        optimizers.observe(self, undo)
        optimizers.observe_closures(self._closure_ends, undo)
        scaling.observe_steps(self._scaler_steps, undo)

    def optimizer_built(self, optimizer: Optimizer) -> None:
        self._weights.held.update(map(id, parameters_of(optimizer)))

    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        """One optimizer may step another inside its own step."""
        self._depth += 1
        if self._depth > 1 or tensor_info.is_capturing():
            return
        self.optimizer_built(optimizer)  # perhaps before the recording began
        if id(optimizer) in self._updates.open.stepped and not self._updates.is_in_backward:
            self._updates.close_if_updated()
        self._awaits_closure = has_closure
        if not has_closure:
            self._read_gradients(optimizer)

    def _closure_ends(self, optimizer: Optimizer) -> None:
        if self._awaits_closure:
            self._awaits_closure = False
            self._read_gradients(optimizer)

    def _read_gradients(self, optimizer: Optimizer) -> None:
        frame = sys._getframe()  # noqa: SLF001
        self._tracer.pause()
        self._updates.is_in_line_search = True
        self._updates.steps += 1
        self._updates.open.stepped.add(id(optimizer))
        with self._updates.looking():
            update = self._updates.open.update
            if update.place is None:
                update.place = executions.locate(frame).place
            self._weights.held_by(parameters_of(optimizer), frame)
            for group in optimizer.param_groups:
                weights = self._weights.held_by(group["params"], frame)
                self._updates.open.add_group(optimizer, group, weights)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._depth -= 1
        if self._depth or id(optimizer) not in self._updates.open.stepped:
            return
        self._tracer.resume()
        self._updates.is_in_line_search = False
        self._tracer.gradient_owners = {}
        with self._updates.looking():
            weights = self._weights.held_by(parameters_of(optimizer), sys._getframe())  # noqa: SLF001
            self._updates.open.step_ends(weights)
            if getattr(optimizer, "found_inf", False):  # a fused optimizer skips the step itself
                self._updates.open.update.is_skipped = True
        self._updates.plan_tracing()

    @contextmanager
    def _scaler_steps(self, optimizer: Any) -> Iterator[None]:
        """After an overflow a GradScaler skips the step. It still counts, as its batch is used."""
        steps = self._updates.steps
        yield
        if self._updates.steps == steps:
            self._updates.open.stepped.add(id(optimizer))
            self._updates.open.update.is_skipped = True

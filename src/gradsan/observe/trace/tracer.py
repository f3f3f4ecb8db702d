"""Switches the trace on for the steps that the sampler picks. A fault of its own ends the trace, and nothing else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from gradsan._torch import calls, functions, nodes
from gradsan._torch.optimizers import parameters_of
from gradsan.model.events import Call, RequiresGrad, Sources, Traced, ZeroGrad
from gradsan.model.history import History
from gradsan.observe import stacks
from gradsan.observe.sampler import LARGE_OP, Sampler
from gradsan.observe.trace.births import Births
from gradsan.observe.trace.operands import LARGE, PLAIN, Op
from gradsan.observe.trace.ops import OpReader
from gradsan.observe.trace.provenance import UNKNOWN, leaves_under
from gradsan.observe.weights.ledger import GradientWatch


class Tracer:
    def __init__(
        self,
        history: History,
        sampler: Sampler,
        gradients: GradientWatch,
        emit: Callable[[Traced], None],
        on_fault: Callable[[], None],
    ) -> None:
        self.sampler, self._on_fault = sampler, on_fault
        self.ops = OpReader(history, gradients, emit)
        self.is_wanted = False
        self.births: Births | None = None
        self.listeners: dict[str, Callable[[str, tuple[Any, ...], dict[str, Any]], object]] = {}
        """By the name of an op. Each is told of it before anything is written, and may not raise."""
        self._watch = functions.FunctionWatch(self, skips_before=True)
        self._is_whole = False

    @property
    def is_on(self) -> bool:
        return self._watch.is_on and not self._watch.is_for_onlooker

    @property
    def met_compiled_code(self) -> bool:
        return self._watch.met_compiled_code

    def step_begins(self) -> None:
        """For a step without a closure, which runs no forward pass and is not worth tracing."""
        if self._watch.is_on:
            self._watch.suspend()

    def step_ends(self) -> None:
        self._watch.resume()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_running = self._watch.suspend()
        try:
            yield
        finally:
            if was_running:
                self._watch.resume()

    def install(self) -> None:
        if module := sys.modules.get(functions.TEST_CASE_MODULE):
            functions.hide_from_test_case(module)
        self.start()

    def peek(self, onlooker: functions.Onlooker) -> None:
        """Shows the onlooker each op, until `end_peek` or the next backward call. That adds nothing to the trace."""
        if self.is_wanted and not self._watch.is_on:
            self.sampler.batch = 0
            self._watch.is_for_onlooker = self._watch.start()
        self._watch.onlooker = onlooker

    def end_peek(self) -> None:
        self._watch.onlooker = None
        if self._watch.is_for_onlooker:
            self._watch.stop()
            self._watch.is_for_onlooker = False

    def start(self) -> None:
        if self.is_wanted and self._watch.start():
            watch = self._watch
            calls.observe_zero_grad(self._zero_grad_begins, watch.resume, watch.undo)
        self._watch.resume()
        self._is_whole = self._watch.is_on

    def stop(self) -> None:
        self._watch.stop()
        self.ops.forget()

    def begin_anew(self) -> None:
        """Where training is likely to start: at a new optimizer, or a new cell of a notebook."""
        try:
            self.end_peek()
            self.sampler.prepare_trace()
            if not self._watch.is_on:
                self.start()
        except Exception:
            self._give_up()

    def backward_begins(self, call: Call) -> None:
        self.end_peek()
        call.traced = self._watch.suspend() and self._watch.is_on and self._is_whole

    def backward_ends(self, call: Call, gradients: Any) -> None:
        if not self.is_wanted:
            return
        if not self.sampler.traces_after(call):
            return self.stop() if self._is_whole else None
        self.ops.restart()
        if gradients and not call.accumulates:
            with nodes.unobserved():
                self.ops.note_gradients(call, gradients, call.stack)
        return self.start()

    def sources_of(self, value: Any) -> Sources:
        return self.ops.provenance.of(value) if type(value) in PLAIN else UNKNOWN

    def note_rewrapped(self, call: Call, leaves: list[torch.Tensor]) -> None:
        found = ((id(leaf), self.sources_of(leaf)) for leaf in leaves if type(leaf) is torch.Tensor)
        # A cut of the leaf itself shares its memory, and says nothing of where it came from.
        call.rewrapped = {
            key: sources
            for key, sources in found
            if any(sources) and not any(key in cut.leaves for part in sources for cut in part)
        }

    def note_parameter(self, parameter: torch.Tensor, data: Any, frame: FrameType) -> None:
        if self.is_on and type(data) in PLAIN and not functions.is_transformed():
            cuts = self.sources_of(data).cuts
            if data.requires_grad:
                cuts = (self.ops.cut("rebuild", "Parameter", leaves_under([data]), frame),)
            if cuts:
                self.ops.emit(RequiresGrad(stacks.caller(frame)[0], id(parameter), True, cuts))

    def before(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Op | None:
        try:
            self.sampler.ops_left -= 1
            if self.sampler.ops_left < 0 and not self.sampler.every_step:
                self.stop()
            elif not functions.is_transformed():
                with nodes.hidden_from_modes():
                    if name in self.listeners:
                        self.listeners[name](name, arguments, options)
                    op = Op((*arguments, *options.values()) if options else arguments)
                    if self.sampler.allowance > 0 and op.is_large:
                        self.sampler.allowance -= LARGE_OP
                    return op
        except Exception:
            self._give_up()
        return None

    def after(self, name: str, token: Op | tuple[Any, ...], result: Any, frame: FrameType) -> None:
        try:
            with nodes.hidden_from_modes():
                op = token if isinstance(token, Op) else self._op_if_eventful(name, token, result)
                if op:
                    self.ops.read(name, op, result, frame)
                if op and self.births:
                    self.births.read(name, op, result, frame)
        except Exception:
            self._give_up()

    def _op_if_eventful(self, name: str, arguments: tuple[Any, ...], result: Any) -> Op | None:
        """For a call that wrote nothing, whose operands are therefore as they were."""
        sampler = self.sampler
        may_pass = sampler.ops_left > 0 and not (self.births or functions.is_transformed())
        if (
            not may_pass
            or name in self.listeners
            or not arguments
            or type(arguments[0]) not in PLAIN
        ):
            return self.before(name, arguments, {})
        if not (
            self.ops.is_uneventful(arguments, result) or self.ops.passes_on(name, arguments, result)
        ):
            return self.before(name, arguments, {})
        sampler.ops_left -= 1
        if sampler.allowance > 0 and arguments[0].numel() > LARGE:
            sampler.allowance -= LARGE_OP
        return None

    def _zero_grad_begins(self, owner: Optimizer | torch.nn.Module, frame: FrameType) -> None:
        try:
            if self._watch.suspend():
                # Not owner.parameters(), which a subclass may have replaced.
                cleared = (
                    parameters_of(owner)
                    if isinstance(owner, Optimizer)
                    else torch.nn.Module.parameters(owner)
                )
                self.ops.emit(ZeroGrad(stacks.caller(frame)[0], frozenset(map(id, cleared))))
        except Exception:
            self._give_up()

    def _give_up(self) -> None:
        self.is_wanted = False
        self._on_fault()
        self._watch.stop()

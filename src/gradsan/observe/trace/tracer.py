"""Switches the trace on for the steps that the sampler picks.

A fault of its own ends the trace, and nothing else.
"""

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
from gradsan.observe.trace.cut_off import leaves_under
from gradsan.observe.trace.operands import LARGE, PLAIN, Op
from gradsan.observe.trace.ops import OpReader
from gradsan.observe.trace.provenance import UNKNOWN
from gradsan.observe.weights.ledger import GradientWatch

OpListener = Callable[[str, tuple[Any, ...], dict[str, Any]], object]
ResultListener = Callable[[str, Op, Any, FrameType], None]


class Tracer:
    def __init__(
        self,
        history: History,
        sampler: Sampler,
        gradients: GradientWatch,
        emit: Callable[[Traced], None],
        on_fault: Callable[[], None],
    ) -> None:
        self.sampler = sampler
        self._on_fault = on_fault
        self.ops = OpReader(history, gradients, emit)
        self.is_wanted = False
        self.listeners: dict[str, OpListener] = {}
        """By the name of an op. Each is called before anything is written, and may not raise."""
        self.on_every_result: ResultListener | None = None
        self._watch = functions.FunctionWatch(self, skips_before=True)
        self._is_whole = False
        """Whether the trace has been on since the last backward call, or since training began."""

    @property
    def is_on(self) -> bool:
        return self._watch.is_on and not self._watch.is_for_hook_only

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
        test_case_module = sys.modules.get(functions.TEST_CASE_MODULE)
        if test_case_module:
            functions.hide_from_test_case(test_case_module)
        self.start()

    def hook_ops(self, hook: functions.OpHook) -> None:
        """Calls the hook before each op, traced or not, until `unhook_ops` or a backward call."""
        if self.is_wanted and not self._watch.is_on:
            self.sampler.calls_to_log = 0
            self._watch.is_for_hook_only = self._watch.start()
        self._watch.op_hook = hook

    def unhook_ops(self) -> None:
        self._watch.op_hook = None
        if self._watch.is_for_hook_only:
            self._watch.stop()
            self._watch.is_for_hook_only = False

    def start(self) -> None:
        watch = self._watch
        if self.is_wanted and watch.start():
            calls.observe_zero_grad(self._zero_grad_begins, watch.resume, watch.undo)
        watch.resume()
        self._is_whole = watch.is_on

    def stop(self) -> None:
        self._watch.stop()
        self.ops.forget()

    def begin_anew(self) -> None:
        """Where training is likely to start: at a new optimizer, or a new cell of a notebook."""
        try:
            self.unhook_ops()
            self.sampler.trace_begins()
            if not self._watch.is_on:
                self.start()
        except Exception:
            self._give_up()

    def backward_begins(self, call: Call) -> None:
        self.unhook_ops()
        was_running = self._watch.suspend()
        call.traced = was_running and self._watch.is_on and self._is_whole

    def backward_ends(self, call: Call, gradients: Any) -> None:
        if not self.is_wanted:
            return
        if not self.sampler.traces_after(call):
            if self._is_whole:
                self.stop()
            return
        self.ops.restart()
        if gradients and not call.accumulates:
            with nodes.unobserved():
                self.ops.cuts.note_gradients(call, gradients, call.stack)
        self.start()

    def sources_of(self, value: Any) -> Sources:
        return self.ops.provenance.of(value) if type(value) in PLAIN else UNKNOWN

    def note_rewrapped(self, call: Call, leaves: list[torch.Tensor]) -> None:
        """Notes the leaves that were made from values that were cut off another graph."""
        call.rewrapped = {}
        for leaf in leaves:
            if type(leaf) is not torch.Tensor:
                continue
            sources = self.sources_of(leaf)
            cuts = sources.cuts + sources.guessed
            # A cut of the leaf itself shares its memory, and says nothing of where it came from.
            if cuts and not any(id(leaf) in cut.leaves for cut in cuts):
                call.rewrapped[id(leaf)] = sources

    def note_parameter(self, parameter: torch.Tensor, data: Any, frame: FrameType) -> None:
        if not self.is_on or type(data) not in PLAIN or functions.is_transformed():
            return
        cuts = self.sources_of(data).cuts
        if data.requires_grad:
            cuts = (self.ops.cuts.cut("rebuild", "Parameter", leaves_under([data]), frame),)
        if cuts:
            self.ops.emit(RequiresGrad(stacks.users_stack(frame), id(parameter), True, cuts))

    def before(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Op | None:
        try:
            sampler = self.sampler
            sampler.ops_left -= 1
            if sampler.ops_left < 0 and not sampler.every_step:
                self.stop()
                return None
            if functions.is_transformed():
                return None
            with nodes.hidden_from_modes():
                if name in self.listeners:
                    self.listeners[name](name, arguments, options)
                op = Op((*arguments, *options.values()) if options else arguments)
                if sampler.allowance > 0 and op.is_large:
                    sampler.allowance -= LARGE_OP
                return op
        except Exception:
            self._give_up()
            return None

    def after(self, name: str, token: Op | tuple[Any, ...], result: Any, frame: FrameType) -> None:
        """`token` is what `before` gave, or the arguments of a call that cannot have written."""
        try:
            with nodes.hidden_from_modes():
                op: Op | None
                if isinstance(token, Op):
                    op = token
                elif self._reads_quickly(name, token, result):
                    return
                else:
                    op = self.before(name, token, {})
                if op is None:
                    return
                self.ops.read(name, op, result, frame)
                if self.on_every_result:
                    self.on_every_result(name, op, result, frame)
        except Exception:
            self._give_up()

    def _reads_quickly(self, name: str, arguments: tuple[Any, ...], result: Any) -> bool:
        sampler = self.sampler
        if sampler.ops_left <= 0 or self.on_every_result or name in self.listeners:
            return False
        if not arguments or type(arguments[0]) not in PLAIN or functions.is_transformed():
            return False
        if not self.ops.reads_quickly(name, arguments, result):
            return False
        sampler.ops_left -= 1
        if sampler.allowance > 0 and arguments[0].numel() > LARGE:
            sampler.allowance -= LARGE_OP
        return True

    def _zero_grad_begins(self, owner: Optimizer | torch.nn.Module, frame: FrameType) -> None:
        try:
            if not self._watch.suspend():
                return
            if isinstance(owner, Optimizer):
                cleared = parameters_of(owner)
            else:
                cleared = list(torch.nn.Module.parameters(owner))  # a subclass may override it
            self.ops.emit(ZeroGrad(stacks.users_stack(frame), frozenset(map(id, cleared))))
        except Exception:
            self._give_up()

    def _give_up(self) -> None:
        self.is_wanted = False
        self._on_fault()
        self._watch.stop()

"""Reports what a model does after eval(): whether it still drops values, or goes on training."""

import weakref
from collections import Counter
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from gradsan._torch import compiler, module_calls
from gradsan.model.probed import CallInEvalMode, DropoutInEvalMode, EvalMode
from gradsan.model.site import Stack
from gradsan.model.tables import bound_by_line
from gradsan.observe import stacks
from gradsan.observe.graph.backward import Backward
from gradsan.observe.probes import call_shapes
from gradsan.observe.probes.base import Probe

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_ATTENTION = "scaled_dot_product_attention"
_LOOKS_PER_LINE = 2
"""A look follows the ops after a call of eval(), whether or not the step is traced."""
_OPS_PER_LOOK = 2000
_MOST_MODELS = 64
"""Each op of a look goes through all of them."""


class _Switched(NamedTuple):
    model: weakref.ref[nn.Module]
    mode: EvalMode


class ModeProbe(Probe):
    events = (CallInEvalMode, DropoutInEvalMode)
    subject = "eval mode"

    def install(self, undo: ExitStack) -> None:
        self._switched: dict[int, _Switched] = {}
        self._looks: Counter[Stack] = Counter()
        self._ops_left = 0
        self.intercept(undo, [nn.Module], "eval", self._eval_begins)

    def _eval_begins(self, arguments: list[Any], options: dict[str, Any], frame: FrameType) -> None:
        # Under a transform the weights are stand-ins, and a GPU cannot be asked anything.
        if not arguments or compiler.is_tracing():
            return
        model = arguments[0]
        stack = stacks.users_stack(frame)
        known = self._switched.get(id(model))
        earlier = known.mode if known and known.model() is model else None
        if earlier and earlier.stack[:1] == stack[:1]:
            if self.history.step > earlier.step:
                earlier.recurs = True
            earlier.stack = stack
            earlier.step = self.history.step
        else:
            self._note_first_switch(model, stack, earlier)
        if self.history.begun:
            self._look_at_next_ops(model, stack[:1])

    def _look_at_next_ops(self, model: nn.Module, line: Stack) -> None:
        if self._looks[line] >= _LOOKS_PER_LINE:
            return
        bound_by_line(self._looks)
        self._looks[line] += 1
        self._ops_left = _OPS_PER_LOOK
        self.recorder.settle()
        self.recorder.tracer.hook_ops(self.guarded(partial(self._op_begins, id(model))))
        self.recorder.sampler.schedule.walk_in(self.history.step + 1)

    def _note_first_switch(self, model: nn.Module, stack: Stack, earlier: EvalMode | None) -> None:
        leaves = frozenset(map(id, nn.Module.parameters(model)))  # a subclass may override it
        trained_by: frozenset[Stack] = frozenset()
        was_uniform = all(part.training for part in nn.Module.modules(model))
        if model.training:
            if self.history.ledger.last("filled", leaves):
                trained_by = frozenset(call.stack for call in list(self.history.calls))
        elif earlier and earlier.trained_by:
            trained_by = earlier.trained_by
            was_uniform = earlier.was_uniform
        mode = EvalMode(stack, self.history.step, leaves, trained_by, was_uniform)
        if len(self._switched) >= _MOST_MODELS:
            del self._switched[next(iter(self._switched))]
        self._switched[id(model)] = _Switched(weakref.ref(model), mode)

    def _op_begins(
        self,
        identity: int,
        name: str,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
        frame: FrameType,
    ) -> None:
        self._ops_left -= 1
        if self._ops_left < 0 or identity not in self._switched:
            self.recorder.tracer.unhook_ops()
            return
        if not torch.is_grad_enabled():
            self._note_validation(arguments, frame)
        rate = _rate_of(name, arguments, options)
        if rate and (dropped := self._dropout_in_eval_mode(name, rate, frame)):
            self.emit(dropped)

    def _note_validation(self, operands: tuple[Any, ...], frame: FrameType) -> None:
        for _, mode in self._switched.values():
            used = mode.leaves.intersection(map(id, operands))
            if used and _running_modules(frame):  # an update also runs with grad mode off
                mode.validated |= used

    def _dropout_in_eval_mode(
        self, name: str, rate: float, frame: FrameType
    ) -> DropoutInEvalMode | None:
        running = _running_modules(frame)
        switched = self._innermost_switched(running)
        model = switched.model() if switched else None
        if switched is None or model is None or model.training:
            return None
        module = running[0]
        cause: Literal["default", "asked", "attention", "new layer"]
        if module.training:
            if not _is_dropout_made_in_forward(running, model):
                return None
            module = running[1]
            cause = "new layer"
        elif name == _ATTENTION:
            cause = "attention"
        elif name in _DROPOUTS and _takes_default(frame):
            cause = "default"
        else:
            cause = "asked"
        stack = stacks.users_stack(frame)
        return DropoutInEvalMode(stack, type(module).__name__, rate, cause, switched.mode)

    def _innermost_switched(self, running: list[nn.Module]) -> _Switched | None:
        for module in running:
            if id(module) in self._switched:
                return self._switched[id(module)]
        return None

    def after_walk(self, backward: Backward) -> None:
        for reference, mode in list(self._switched.values()):
            model = reference()
            if model is None or model.training:
                continue
            if not mode.leaves.isdisjoint(backward.call.leaves or ()):
                self.emit(CallInEvalMode(backward.call, mode, _layers_switched_off(model)))


def _is_dropout_made_in_forward(running: list[nn.Module], model: nn.Module) -> bool:
    """Such a layer is not part of the model, so eval() does not reach it."""
    layer = running[0]
    if any(part is layer for part in nn.Module.modules(model)) or running[1].training:
        return False
    return type(layer).__module__.startswith("torch.nn.modules.dropout")


def _rate_of(name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> float | None:
    """The share of values that this op drops."""
    if name == _ATTENTION:
        rate = arguments[4] if len(arguments) > 4 else options.get("dropout_p")
    elif name.removesuffix("_") in _DROPOUTS and len(arguments) == 3 and arguments[2] is True:
        rate = arguments[1]
    else:
        return None
    return rate if isinstance(rate, float) else None


def _takes_default(frame: FrameType) -> bool:
    """For the frame of F.dropout or its like, whose third argument is `training`."""
    if frame.f_globals.get("__name__") != "torch.nn.functional" or frame.f_back is None:
        return False
    return call_shapes.leaves_out(frame.f_back, 2, "training")


def _running_modules(frame: FrameType) -> list[nn.Module]:
    """Innermost first."""
    modules = []
    for caller in module_calls.running(frame):
        module = caller() if isinstance(caller, weakref.ref) else None
        if module is not None:
            modules.append(module)
    return modules


def _layers_switched_off(model: nn.Module) -> list[str]:
    """The classes of the layers that behave otherwise because they are in eval mode."""
    names = []
    for layer in nn.Module.modules(model):
        if not layer.training and _depends_on_mode(layer):
            names.append(type(layer).__name__)
    return list(dict.fromkeys(names))


def _depends_on_mode(layer: nn.Module) -> bool:
    attributes = vars(layer)
    if attributes.get("track_running_stats") is True:
        return True
    rate = attributes.get("p", attributes.get("dropout"))
    is_built_in = type(layer).__module__.startswith("torch.nn.")
    return is_built_in and isinstance(rate, float) and rate > 0

"""Reports what a model does after eval(): whether it still drops values, and whether it goes on training."""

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
from gradsan.observe import stacks
from gradsan.observe.graph.backward import Backward
from gradsan.observe.probes import call_shapes
from gradsan.observe.probes.base import Probe

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_ATTENTION = "scaled_dot_product_attention"
_PEEKS_PER_LINE, _PEEKED_OPS, _MOST_PEEKS = 2, 2000, 24
_MOST_MODELS = 64


class _Switched(NamedTuple):
    model: weakref.ref[nn.Module]
    mode: EvalMode


class ModeProbe(Probe):
    events = (CallInEvalMode, DropoutInEvalMode)
    subject = "eval mode"

    def install(self, undo: ExitStack) -> None:
        self._switched: dict[int, _Switched] = {}
        self._peeks: Counter[Stack] = Counter()
        self._ops_left = 0
        self.intercept(undo, [nn.Module], "eval", self._eval_begins)

    def _eval_begins(self, arguments: list[Any], options: dict[str, Any], frame: FrameType) -> None:
        if not arguments or compiler.is_tracing():
            return
        model, stack = arguments[0], stacks.users_stack(frame)
        known = self._switched.get(id(model))
        earlier = known.mode if known and known.model() is model else None
        if earlier and earlier.stack[:1] == stack[:1]:
            mode = earlier
            mode.recurs |= self.history.step > mode.step
            mode.stack, mode.step = stack, self.history.step
        else:
            mode = self._first_switch(model, stack, earlier)
        if (
            self.history.begun
            and self._peeks[stack[:1]] < _PEEKS_PER_LINE
            and self._peeks.total() < _MOST_PEEKS
        ):
            self._peeks[stack[:1]] += 1
            self._ops_left = _PEEKED_OPS
            self.recorder.settle()
            self.recorder.tracer.hook_ops(self.guarded(partial(self._op_begins, id(model))))
            self.recorder.sampler.schedule.walk_in(self.history.step + 1)

    def _first_switch(self, model: nn.Module, stack: Stack, earlier: EvalMode | None) -> EvalMode:
        leaves = frozenset(
            map(id, nn.Module.parameters(model))
        )  # a subclass may have replaced its own method
        was_trained = model.training and self.history.ledger.last("filled", leaves)
        trained_by = frozenset(call.stack for call in list(self.history.calls) if was_trained)
        was_uniform = all(part.training for part in nn.Module.modules(model))
        if earlier and earlier.trained_by and not model.training:
            trained_by, was_uniform = earlier.trained_by, earlier.was_uniform
        mode = EvalMode(stack, self.history.step, leaves, trained_by, was_uniform)
        if len(self._switched) >= _MOST_MODELS:
            del self._switched[next(iter(self._switched))]
        self._switched[id(model)] = _Switched(weakref.ref(model), mode)
        return mode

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
        switched = next(
            (self._switched[id(one)] for one in running if id(one) in self._switched), None
        )
        if switched is None or (model := switched.model()) is None or model.training:
            return None
        module = running[0]
        way: Literal["default", "asked", "attention", "new layer"] = (
            "attention" if name == _ATTENTION else "asked"
        )
        if module.training:
            if any(part is module for part in nn.Module.modules(model)) or running[1].training:
                return None
            if not type(module).__module__.startswith("torch.nn.modules.dropout"):
                return None
            module, way = running[1], "new layer"
        elif name in _DROPOUTS and _takes_default(frame):
            way = "default"
        return DropoutInEvalMode(
            stacks.users_stack(frame), type(module).__name__, rate, way, switched.mode
        )

    def after_walk(self, backward: Backward) -> None:
        for reference, mode in list(self._switched.values()):
            model = reference()
            if (
                model is not None
                and not model.training
                and not mode.leaves.isdisjoint(backward.call.leaves or ())
            ):
                self.emit(CallInEvalMode(backward.call, mode, _layers_switched_off(model)))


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
    is_functional = frame.f_globals.get("__name__") == "torch.nn.functional"
    return (
        is_functional
        and frame.f_back is not None
        and call_shapes.leaves_out(frame.f_back, 2, "training")
    )


def _running_modules(frame: FrameType) -> list[nn.Module]:
    """Innermost first."""
    references = [one for one in module_calls.running(frame) if isinstance(one, weakref.ref)]
    return [module for reference in references if (module := reference()) is not None]


def _layers_switched_off(model: nn.Module) -> list[str]:
    found = []
    for layer in nn.Module.modules(model):
        rate = vars(layer).get("p", vars(layer).get("dropout"))
        drops = (
            type(layer).__module__.startswith("torch.nn.") and isinstance(rate, float) and rate > 0
        )
        if not layer.training and (drops or vars(layer).get("track_running_stats") is True):
            found.append(type(layer).__name__)
    return list(dict.fromkeys(found))

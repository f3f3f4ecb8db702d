"""Optimizers, from outside."""

import functools
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from gradsan._torch import compiler
from gradsan._torch.patches import replace


class Observer(Protocol):
    """None of these may raise."""

    wants_step_begins: bool
    """Read before each step, so that most steps cost no further call."""

    def optimizer_built(self, optimizer: Optimizer) -> None: ...
    def step_begins(self, optimizer: Optimizer, *, has_closure: bool) -> None: ...
    def optimizer_stepped(self, optimizer: Optimizer) -> None: ...


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_zero_rate(optimizer: Optimizer) -> bool:
    """A rate that is a tensor is not read, since that could wait for a GPU."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return all(isinstance(rate, int | float) and rate == 0 for rate in rates)


def observe(observer: Observer, undo: ExitStack) -> None:
    """The hooks stay until `undo` is closed: adding or removing one would make another thread's step raise."""
    original = Optimizer.add_param_group

    @functools.wraps(original)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        original(self, param_group)
        observer.optimizer_built(self)

    def before_step(
        optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        if (
            not is_dynamo_compiling() and observer.wants_step_begins
        ):  # a compiled step inlines its hooks
            observer.step_begins(
                optimizer, has_closure=any(map(callable, (*arguments[1:], *options.values())))
            )

    def after_step(optimizer: Optimizer, arguments: Any, options: Any) -> None:
        if not is_dynamo_compiling():
            observer.optimizer_stepped(optimizer)

    compiler.hide(add_param_group, before_step, after_step)
    replace(undo, Optimizer, "add_param_group", add_param_group)
    undo.callback(_remove, register_optimizer_step_pre_hook(before_step))
    undo.callback(_remove, register_optimizer_step_post_hook(after_step))


def observe_closures(evaluated: Callable[[Optimizer], None], undo: ExitStack) -> None:
    """`evaluated` is called each time that the closure of a step has run, before the step uses the gradients."""

    def before_step(
        optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if is_dynamo_compiling():
            return None

        def observed(closure: Callable[[], Any]) -> Callable[[], Any]:
            @functools.wraps(closure, updated=())
            def evaluate() -> Any:
                loss = closure()
                evaluated(optimizer)
                return loss

            return evaluate

        if callable(options.get("closure")):
            return arguments, {**options, "closure": observed(options["closure"])}
        if len(arguments) > 1 and callable(arguments[1]):
            return (arguments[0], observed(arguments[1]), *arguments[2:]), options
        return None

    compiler.hide(before_step)
    undo.callback(_remove, register_optimizer_step_pre_hook(before_step))


def _idle(*given: object) -> None:
    pass


def _remove(hook: RemovableHandle) -> None:
    """Inside a step PyTorch may be going through its hooks, and raises if one goes. It is then only made idle."""
    frames = (
        frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)
    )
    is_in_step = any(frame.f_globals.get("__name__") == Optimizer.__module__ for frame in frames)
    hooks = hook.hooks_dict_ref()
    if is_in_step and hooks:
        hooks[hook.id] = _idle
    else:
        hook.remove()

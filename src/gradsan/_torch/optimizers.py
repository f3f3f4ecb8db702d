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
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def has_zero_rate(optimizer: Optimizer) -> bool:
    """A rate that is a tensor is not read, since that could wait for a GPU."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return all(isinstance(rate, int | float) and rate == 0 for rate in rates)


def observe(observer: Observer, undo: ExitStack) -> None:
    """The hooks stay until `undo` is closed. Changing them makes another thread's step raise."""
    original = Optimizer.add_param_group

    @functools.wraps(original)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        original(self, param_group)
        observer.optimizer_built(self)

    def before_step(
        optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        # A compiled step inlines its hooks.
        if not is_dynamo_compiling() and observer.wants_step_begins:
            has_closure = any(map(callable, (*arguments[1:], *options.values())))
            observer.step_begins(optimizer, has_closure=has_closure)

    def after_step(optimizer: Optimizer, arguments: Any, options: Any) -> None:
        if not is_dynamo_compiling():
            observer.optimizer_stepped(optimizer)

    compiler.hide(add_param_group, before_step, after_step)
    replace(undo, Optimizer, "add_param_group", add_param_group)
    undo.callback(_remove, register_optimizer_step_pre_hook(before_step))
    undo.callback(_remove, register_optimizer_step_post_hook(after_step))


def observe_closures(evaluated: Callable[[Optimizer], None], undo: ExitStack) -> None:
    """Calls `evaluated` after each run of a step's closure, before the step uses the gradients."""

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
    """Inside a step PyTorch raises if a hook goes away, so there it is only made idle."""
    hooks = hook.hooks_dict_ref()
    if hooks and _is_any_thread_in_step():
        hooks[hook.id] = _idle
    else:
        hook.remove()


def _is_any_thread_in_step() -> bool:
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_globals.get("__name__") == Optimizer.__module__:
                return True
    return False

"""Being told of backward calls, cleared gradients and new parameters."""

import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch.optim.optimizer import Optimizer

from gradsan._torch import compiler
from gradsan._torch.patches import hide_from_warnings, replace


class Request(NamedTuple):
    outputs: Sequence[Any]
    retains: bool
    creates: bool
    inputs: Sequence[Any]
    accumulates: bool


class Observer(Protocol):
    """None of these may raise."""

    def backward_begins(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any: ...
    def backward_ends(self, token: Any, result: Any, error: BaseException | None) -> None: ...


def request(
    tensors: Sequence[Any],
    grad_tensors: object,
    keep_graph: bool,
    create_graph: bool,
    inputs: Sequence[Any] | None = None,
    allow_unreachable: bool = False,
    accumulate_grad: bool = False,
    *later: object,
    **later_options: object,
) -> Request:
    """Takes the engine's own arguments."""
    return Request(
        tensors, bool(keep_graph), bool(create_graph), inputs or (), bool(accumulate_grad)
    )


def request_in(frames: Sequence[FrameType]) -> Request | None:
    """The call that was under way in the frames of a traceback."""
    for frame in reversed(frames):
        if frame.f_code.co_name == "_engine_run_backward" and "t_outputs" in (
            variables := frame.f_locals
        ):
            return request(variables["t_outputs"], *variables["args"], **variables["kwargs"])
    return None


def observe_backward(observer: Observer, undo: ExitStack) -> None:
    original: Callable[..., Any] = torch.autograd.graph._engine_run_backward

    @functools.wraps(original)
    def run_backward(*arguments: Any, **options: Any) -> Any:
        token = observer.backward_begins(arguments, options)
        try:
            result = original(*arguments, **options)
        except BaseException as error:
            observer.backward_ends(token, None, error)
            error.__traceback__ = (
                error.__traceback__ and error.__traceback__.tb_next
            )  # without this frame
            raise
        observer.backward_ends(token, result, None)
        return result

    hide_from_warnings(run_backward)
    compiler.hide(run_backward, callees=False)
    replace(undo, torch.autograd, "_engine_run_backward", run_backward)
    replace(undo, torch.autograd.graph, "_engine_run_backward", run_backward)


def retain_and_copy_saves(undo: ExitStack) -> None:
    """From now on no graph is freed, and no write spoils what a graph has saved."""
    original: Callable[..., Any] = torch.autograd.graph._engine_run_backward

    @functools.wraps(original)
    def run_backward(
        outputs: Any, gradients: Any, keep_graph: bool, *arguments: Any, **options: Any
    ) -> Any:
        return original(outputs, gradients, True, *arguments, **options)

    replace(undo, torch.autograd, "_engine_run_backward", run_backward)
    replace(undo, torch.autograd.graph, "_engine_run_backward", run_backward)
    undo.enter_context(
        torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().clone(), lambda copy: copy
        )
    )


def observe_zero_grad(
    begins: Callable[[Any, FrameType], None], ends: Callable[[], object], undo: ExitStack
) -> None:
    def observed(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def zero_grad(self: Any, *arguments: Any, **options: Any) -> Any:
            begins(self, sys._getframe(1))
            try:
                return original(self, *arguments, **options)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            finally:
                ends()

        compiler.hide(zero_grad)
        return zero_grad

    for owner in (Optimizer, torch.nn.Module):
        replace(undo, owner, "zero_grad", observed(owner.zero_grad))


def observe_parameters(
    made: Callable[[torch.Tensor, Any, FrameType], None], undo: ExitStack
) -> None:
    """`made` gets each new nn.Parameter, and the tensor that it was made from."""
    original: Callable[..., torch.Tensor] = torch.nn.Parameter.__new__

    @functools.wraps(original)
    def new(cls: type, *arguments: Any, **options: Any) -> torch.Tensor:
        try:
            parameter = original(cls, *arguments, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        made(parameter, arguments[0] if arguments else options.get("data"), sys._getframe(1))
        return parameter

    compiler.hide(new)
    replace(undo, torch.nn.Parameter, "__new__", staticmethod(new))

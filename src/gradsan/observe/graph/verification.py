"""For --verify: runs the user's custom Functions again, on copies of their inputs, and leaves no mark."""

import copy
import inspect
import io
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
)
from types import FrameType
from typing import Any

import torch

from gradsan._torch import compiler, nodes, randomness
from gradsan._torch.patches import replace
from gradsan.compat import ignoring_warnings
from gradsan.model.events import WrongGradient
from gradsan.observe import stacks
from gradsan.observe.graph import finite_differences, functions
from gradsan.source.ownership import is_users


class Verifier:
    """Each Function is checked on its calls 1, 2, 4, 8 and so on, since zeros at the start can hide a fault."""

    def __init__(
        self,
        emit: Callable[[WrongGradient], None],
        unwatched: Callable[[], AbstractContextManager[None]],
        notice: Callable[[str], None],
    ) -> None:
        self.emit, self.unwatched, self.notice = emit, unwatched, notice
        self._calls: Counter[Any] = Counter()
        self._decided: set[Any] = set()
        self._is_checking = False

    def install(self, undo: ExitStack) -> None:
        original = inspect.getattr_static(
            torch.autograd.Function, "apply"
        )  # written in Python or in C, by version

        def apply(function: Any, *arguments: Any, **options: Any) -> Any:
            if (
                not (options or self._is_checking or compiler.is_tracing())
                and torch.is_grad_enabled()
            ):
                self._consider(function, arguments, sys._getframe(1))  # noqa: SLF001
            return original.__get__(None, function)(*arguments, **options)

        compiler.hide(apply, callees=False)
        compiler.hide(Verifier._consider)
        replace(undo, torch.autograd.Function, "apply", classmethod(apply))

    def _consider(self, function: Any, arguments: tuple[Any, ...], frame: FrameType) -> None:
        self._is_checking = True
        try:
            code = getattr(functions.backward_of(function), "__code__", None)
            if code and is_users(code.co_filename) and function not in self._decided:
                self._check(function, arguments, frame)
        except Exception as error:
            self._decided.add(function)
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            if (
                f"{function.__name__}Backward returned" not in cause
            ):  # the program's own pass will raise that too
                self.notice(f"could not verify the backward of {function.__name__} ({cause})")
        finally:
            self._is_checking = False

    def _check(self, function: Any, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if not any(torch.is_tensor(one) and one.requires_grad for one in arguments):
            return
        self._calls[function] += 1
        if self._calls[function].bit_count() > 1:
            return
        if any(inspect.isroutine(one) and _has_state(one) for one in arguments):
            raise TypeError("it is given a function, whose side effects cannot be undone")

        def run(inputs: list[Any]) -> Any:
            with _same_chance(arguments), _same_globals(function):
                return function.apply(*inputs)

        with self.unwatched(), _silent(), _same_chance(arguments), _same_globals(function):
            found = finite_differences.compare(run, arguments)
        if found:
            self._decided.add(function)
            self.emit(
                WrongGradient(functions.describe(function), stacks.users_stack(frame), *found)
            )


def _has_state(routine: Any) -> bool:
    code = getattr(routine, "__code__", None)
    return inspect.ismethod(routine) or (code is not None and is_users(code.co_filename))


@contextmanager
def _silent() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), ignoring_warnings():
        yield


@contextmanager
def _same_chance(arguments: tuple[Any, ...]) -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            undo.callback(numpy_random.set_state, numpy_random.get_state())
        undo.enter_context(randomness.preserved(arguments))
        yield


@contextmanager
def _same_globals(function: Any) -> Iterator[None]:
    """Puts back the class's attributes, and the variables from outside that its methods name, one level deep."""
    with ExitStack() as undo:
        values = []
        for name, value in vars(function).items():
            if not name.startswith("__"):
                undo.callback(setattr, function, name, value)
                values.append(value)
        for method in map(
            inspect.unwrap,
            (function.forward, function.setup_context, functions.backward_of(function)),
        ):
            for name in method.__code__.co_names & method.__globals__.keys():
                undo.callback(method.__globals__.__setitem__, name, method.__globals__[name])
                values.append(method.__globals__[name])
            for cell in method.__closure__ or ():
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
                values.append(cell.cell_contents)
        for value in values:
            _preserve(value, undo)
        yield


def _preserve(value: Any, undo: ExitStack) -> None:
    if isinstance(value, list):
        undo.callback(value.__setitem__, slice(None), list(value))
    elif isinstance(value, dict | set):
        undo.callback(value.update, copy.copy(value))
        undo.callback(value.clear)
    elif isinstance(value, torch.Tensor) and nodes.has_plain_data(value):
        undo.callback(value.data.copy_, value.detach().clone())
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, random.Random):
        undo.callback(value.setstate, value.getstate())
    elif type(value).__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, torch.nn.Module):
        raise TypeError("it uses a module from outside, whose state cannot be put back")
    elif (
        not (callable(value) or inspect.ismodule(value))
        and type(getattr(value, "__dict__", None)) is dict
    ):
        _preserve(vars(value), undo)

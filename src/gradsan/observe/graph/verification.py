"""For --verify: runs the user's custom Functions again, on copies of their inputs."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

import torch

from gradsan._torch import compiler
from gradsan._torch.patches import replace
from gradsan.model.events import WrongGradient
from gradsan.observe import stacks
from gradsan.observe.graph import finite_differences, functions
from gradsan.observe.graph.isolation import globals_restored, random_state_restored, silenced
from gradsan.source.ownership import is_users

_LONGEST_CAUSE = 200


class Verifier:
    """Checks a Function on its calls 1, 2, 4, 8 and so on: zeros at the start can hide a fault."""

    def __init__(
        self,
        emit: Callable[[WrongGradient], None],
        unwatched: Callable[[], AbstractContextManager[None]],
        notice: Callable[[str], None],
    ) -> None:
        self.emit = emit
        self.unwatched = unwatched
        self.notice = notice
        self._calls: Counter[Any] = Counter()
        self._decided: set[Any] = set()
        self._is_checking = False

    def install(self, undo: ExitStack) -> None:
        # It is a classmethod, written in Python or in C according to the version.
        original = inspect.getattr_static(torch.autograd.Function, "apply")

        def apply(function: Any, *arguments: Any, **options: Any) -> Any:
            is_off_limits = options or self._is_checking or compiler.is_tracing()
            if not is_off_limits and torch.is_grad_enabled():
                self._consider(function, arguments, sys._getframe(1))  # noqa: SLF001
            return original.__get__(None, function)(*arguments, **options)

        compiler.hide(apply, callees=False)
        compiler.hide(Verifier._consider)
        replace(undo, torch.autograd.Function, "apply", classmethod(apply))

    def _consider(self, function: Any, arguments: tuple[Any, ...], frame: FrameType) -> None:
        self._is_checking = True
        try:
            if function not in self._decided and _is_users_code(functions.backward_of(function)):
                self._check(function, arguments, frame)
        except Exception as error:
            self._decided.add(function)
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:_LONGEST_CAUSE]
            will_be_raised_again = f"{function.__name__}Backward returned" in cause
            if not will_be_raised_again:
                self.notice(f"could not verify the backward of {function.__name__} ({cause})")
        finally:
            self._is_checking = False

    def _check(self, function: Any, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if not any(tensor.requires_grad for tensor in filter(torch.is_tensor, arguments)):
            return
        self._calls[function] += 1
        is_power_of_two = self._calls[function].bit_count() == 1
        if not is_power_of_two:
            return
        if any(map(_may_have_side_effects, arguments)):
            raise TypeError("it is given a function, whose side effects cannot be undone")

        def run(inputs: list[Any]) -> Any:
            with random_state_restored(arguments), globals_restored(function):
                return function.apply(*inputs)

        with (
            self.unwatched(),
            silenced(),
            random_state_restored(arguments),
            globals_restored(function),
        ):
            disagreement = finite_differences.compare(run, arguments)
        if disagreement:
            self._decided.add(function)
            stack = stacks.users_stack(frame)
            self.emit(WrongGradient(functions.describe(function), stack, *disagreement))


def _is_users_code(routine: Any) -> bool:
    code = getattr(routine, "__code__", None)
    return code is not None and is_users(code.co_filename)


def _may_have_side_effects(argument: Any) -> bool:
    if not inspect.isroutine(argument):
        return False
    return inspect.ismethod(argument) or _is_users_code(argument)

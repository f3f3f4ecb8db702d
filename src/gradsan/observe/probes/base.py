"""What all probes share. One that fails is stopped, and nothing else is."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any, ClassVar, TypeVar

from gradsan._torch import compiler, nodes, wrapping
from gradsan.observe.graph.backward import Backward
from gradsan.observe.recorder import Recorder

T = TypeVar("T")


class Probe:
    events: ClassVar[tuple[type, ...]]
    subject: ClassVar[str]
    """What it watches, for a notice."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.history = recorder.history
        self._has_failed = False

    def install(self, undo: ExitStack) -> None:
        raise NotImplementedError

    def before_walked_call(self, backward: Backward) -> None:
        pass

    def after_walk(self, backward: Backward) -> None:
        pass

    def emit(self, event: object) -> None:
        self.recorder.settle()
        self.recorder.listener.event(event, sys._getframe())  # noqa: SLF001

    def guarded(self, work: Callable[..., T]) -> Callable[..., T | None]:
        """Wraps a callback, so that a fault in it stops this probe and does not reach the user."""

        def run(*arguments: Any) -> T | None:
            if self._has_failed or not self.recorder.active:
                return None
            try:
                with nodes.hidden_from_modes():
                    return work(*arguments)
            except Exception:
                self._has_failed = True
                self.recorder.listener.fault(f"watching {self.subject}")
                return None

        compiler.hide(run)
        return run

    def intercept(
        self, undo: ExitStack, owners: list[Any], name: str, before: wrapping.Before
    ) -> None:
        """Calls `before` ahead of each call of the function that `owners` have under this name."""

        def begin(
            arguments: list[Any], options: dict[str, Any], frame: FrameType
        ) -> wrapping.Afterwards | None:
            afterwards = before(arguments, options, frame)
            return self.guarded(afterwards) if afterwards else None

        wrapping.observe(undo, owners, name, self.guarded(begin))

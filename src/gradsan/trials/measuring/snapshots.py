"""When a trial looks at all that the program holds: in some steps, and at its end."""

import multiprocessing
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any

import torch

from gradsan._torch import compiler, hiding, nodes
from gradsan._torch.patches import replace
from gradsan.model.trial import STRIDE, Snapshot, Value
from gradsan.observe import stacks
from gradsan.observe.recorder import Recorder
from gradsan.trials.measuring import values

_STEPS = (1, 2, 3, 5, 10, 20)
"""And one in each stride. Most harm to state lasts, so a few looks find it."""
_SPARE_SECONDS = 0.25
"""Until this is spent, every step is looked at, which shows harm that is overwritten later."""
_MOST_UPDATES_IN_A_STEP = 4
_MOST_OUTPUTS = 40


def _is_sampled(step: int) -> bool:
    return step in _STEPS or (step > 0 and step % STRIDE == 0)


class Snapshots:
    def __init__(self, recorder: Recorder, fault: Callable[[str], None]) -> None:
        self.recorder = recorder
        self.fault = fault
        self.taken: list[Snapshot] = []
        self.trained: set[int] = set()
        """The ids of the leaves that an optimizer holds, or that a gradient has reached."""
        self._step = 0
        self._updates_in_step = 0
        self._loss = 0.0
        self._seconds = 0.0
        self._is_looking = False
        self._outputs: set[tuple[int, ...]] = set()
        self._at_output: dict[str, Value] = {}

    def install(self, undo: ExitStack) -> None:
        """The variables of main() are gone at exit, so they are read when it prints or saves."""
        replace(undo, torch, "save", self._as_output(torch.save))
        with suppress(AttributeError):  # there is no stream, or it takes no attributes
            replace(undo, sys.stdout, "write", self._as_output(sys.stdout.write))

    def call_begins(self, step: int, loss: Callable[[], float]) -> None:
        self._at_output = {}
        is_first = step > self._step
        if is_first:
            self._step = step
            self._updates_in_step = 0
            self._loss = 0.0
            self._is_looking = _is_sampled(step) or self._seconds < _SPARE_SECONDS
        if self._is_looking:
            self._loss += loss()
            if is_first:
                self._take("backward")

    def updated(self) -> None:
        self._updates_in_step += 1
        if _is_sampled(self._step) and self._updates_in_step <= _MOST_UPDATES_IN_A_STEP:
            self._take("update")

    def program_ends(self) -> None:
        is_loader = multiprocessing.parent_process() is not None and not self._step
        if not is_loader:
            self.taken.append(Snapshot(self._step, "end", self._at_output | self._values()))

    def _take(self, moment: str) -> None:
        start = time.thread_time()
        self.taken.append(
            Snapshot(self._step, moment, self._values(), self._loss, nodes.next_sequence())
        )
        self._seconds += time.thread_time() - start

    def _as_output(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def output(*arguments: Any, **options: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                self._note_output()
            return original(*arguments, **options)

        compiler.hide(output)
        return output

    def _note_output(self) -> None:
        """Looks only at the first output from each place, since a loop may print in every step."""
        frames = stacks.users_frames(sys._getframe())  # noqa: SLF001
        place = tuple(map(stacks.place_of, frames))
        is_in_function = any(frame.f_code.co_name != "<module>" for frame in frames)
        if is_in_function and place not in self._outputs and len(self._outputs) < _MOST_OUTPUTS:
            self._outputs.add(place)
            self._at_output |= self._values()

    def _values(self) -> dict[str, Value]:
        if not self.recorder.active or not self.recorder.sampler.threads.is_single:
            return {}
        if compiler.is_tracing():
            return {}
        try:
            with hiding.unobserved():
                return values.of_program(stacks.users_frames(sys._getframe()), self.trained)  # noqa: SLF001
        except Exception:
            self.fault("measuring the program's state")
            return {}

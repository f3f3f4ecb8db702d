"""Sees whether a function lets go of a result, or hands it to its caller.

The trace cannot see a return. But it can see where the result dies.
"""

import sys
import weakref
from types import CodeType, FrameType

import torch

from gradsan._torch import compiler
from gradsan._torch.functions import RELAY
from gradsan.model.events import Dropped, Use
from gradsan.model.history import History
from gradsan.observe import stacks


class DropWatch:
    def __init__(self, history: History) -> None:
        self._history = history
        self._watched: dict[int, weakref.ref[torch.Tensor]] = {}

    def watch(self, result: torch.Tensor, use: Use, frame: FrameType) -> None:
        maker = _outside_torch(frame)
        # A library's model may compute more than its caller wants, which is no mistake.
        if maker is None or not stacks.is_users_frame(maker):
            return
        identity = id(result)
        code = maker.f_code
        callers = stacks.key_of(maker.f_back)

        def died(_: object) -> None:
            self._watched.pop(identity, None)
            running = sys._getframe().f_back  # noqa: SLF001
            is_same_run = self._history.begun == use.before or code.co_name == "<module>"
            if is_same_run and _is_in_call(running, code, callers):
                self._history.trace.append(Dropped(use.stack, use, before=self._history.begun))

        compiler.hide(died)
        self._watched[identity] = weakref.ref(result, died)


def _is_in_call(running: FrameType | None, code: CodeType, callers: tuple[int, ...]) -> bool:
    # A function's variables die after its frame has gone, while its caller stands at the call.
    if stacks.key_of(running) == callers:
        return True
    if running is None or running.f_code is not code:
        return False
    return stacks.key_of(running.f_back) == callers


def _outside_torch(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "gradsan") and frame.f_code.co_name != RELAY:
            break
        frame = frame.f_back
    return frame

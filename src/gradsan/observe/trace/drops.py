"""Sees whether a function lets go of a result, or hands it to its caller. The trace cannot see a return."""

import sys
import weakref
from types import FrameType

import torch

from gradsan._torch import compiler
from gradsan._torch.functions import RELAY
from gradsan.model.events import Dropped, Use
from gradsan.model.history import History
from gradsan.observe import stacks

_MOST_WATCHED = 1000


class DropWatch:
    def __init__(self, history: History) -> None:
        self._history = history
        self._watched: dict[int, weakref.ref[torch.Tensor]] = {}

    def watch(self, result: torch.Tensor, use: Use, frame: FrameType) -> None:
        """A library's model may compute more than its caller wants, so only the user's own functions count."""
        maker = _outside_torch(frame)
        if maker is None or not stacks.is_users_frame(maker) or len(self._watched) > _MOST_WATCHED:
            return
        identity = id(result)
        code = maker.f_code
        callers = stacks.key_of(maker.f_back)

        def died(_: object) -> None:
            self._watched.pop(identity, None)
            here = sys._getframe().f_back  # noqa: SLF001
            # A function's variables die after its frame has gone, while its caller still stands at the call.
            is_returning = stacks.key_of(here) == callers
            is_inside = (
                here is not None and here.f_code is code and stacks.key_of(here.f_back) == callers
            )
            is_same_run = self._history.begun == use.before or code.co_name == "<module>"
            if (is_returning or is_inside) and is_same_run:
                self._history.trace.append(Dropped(use.stack, use, before=self._history.begun))

        compiler.hide(died)
        self._watched[identity] = weakref.ref(result, died)


def _outside_torch(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "gradsan") and frame.f_code.co_name != RELAY:
            break
        frame = frame.f_back
    return frame

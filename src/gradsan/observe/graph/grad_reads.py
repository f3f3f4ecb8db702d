"""Learns from PyTorch's own warning, shown or not, that .grad of a non-leaf was read."""

import re
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from gradsan._torch import compiler, nodes
from gradsan._torch.functions import RELAY
from gradsan.model.leaves import NonLeafGradRead
from gradsan.model.site import Site
from gradsan.observe import stacks
from gradsan.observe.graph import snapshot
from gradsan.observe.heap import holders, members, operands

WARNING = "The .grad attribute of a Tensor that is not a leaf"
_FRAMES_OF_A_MODE = ("__torch_function__", RELAY)


class _Listener:
    """Stands as the pattern of a warnings filter, so that it is shown each warning's text.

    It never matches. Libraries copy and pickle the filters, and then get a real pattern.
    """

    pattern = "(?!)"

    def __init__(self, heard: Callable[[FrameType | None], None]) -> None:
        self.heard = heard

    def match(self, text: str) -> None:
        if text.startswith(WARNING):
            self.heard(sys._getframe().f_back)  # noqa: SLF001

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)


class GradReads:
    def __init__(
        self, emit: Callable[[NonLeafGradRead], None], on_fault: Callable[[str], None]
    ) -> None:
        self.emit = emit
        self.on_fault = on_fault
        self.filter: Any = ("default", _Listener(self._heard), UserWarning, None, 0)
        self.seen: set[Site] = set()
        self.is_on = False

    def install(self, undo: ExitStack) -> None:
        compiler.hide(_Listener.match)
        self.is_on = True
        self.go_first()
        undo.callback(self._stop)

    def go_first(self) -> None:
        """An earlier filter that matches would keep the warning from this one."""
        is_first = bool(warnings.filters) and warnings.filters[0] is self.filter
        if self.is_on and not is_first:
            self._leave()
            warnings.filters.insert(0, self.filter)  # type: ignore[attr-defined]

    def _leave(self) -> None:
        if self.filter in warnings.filters:
            warnings.filters.remove(self.filter)  # type: ignore[attr-defined]

    def _stop(self) -> None:
        self.is_on = False
        self._leave()

    def _heard(self, frame: FrameType | None) -> None:
        try:
            traced: tuple[Any, ...] = ()
            while frame is not None and frame.f_code.co_name in _FRAMES_OF_A_MODE:
                traced = traced or members.frame_variables(frame).get("arguments", ())
                frame = frame.f_back
            if self.is_on and frame is not None and stacks.is_users_frame(frame):
                with nodes.unobserved():
                    self._describe(frame, traced)
        except Exception:
            self.is_on = False
            self.on_fault("checking reads of .grad")

    def _describe(self, frame: FrameType, traced: tuple[Any, ...]) -> None:
        """The warning does not say which tensor was read. `traced` has it, in a traced step."""
        site = stacks.site_at(frame.f_code, frame.f_lasti)
        if site in self.seen:
            return
        self.seen.add(site)
        tensor = traced[0] if traced else operands.owner_of_attribute(frame, "grad")
        graph = None
        if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
            taken = snapshot.take([tensor])
            taken.name_from(holders.search(stacks.users_frames(frame), holders.QUESTION))
            graph = taken.graph
        self.emit(NonLeafGradRead(site, graph))

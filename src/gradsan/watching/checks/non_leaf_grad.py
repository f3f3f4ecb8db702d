"""Learns from PyTorch's own warning that .grad of a non-leaf was read, whether or not that warning is shown."""

import ast
import re
import sys
import warnings
from types import FrameType
from typing import Any

import torch

from gradsan._torch import compiler, nodes
from gradsan.model.site import Site
from gradsan.rules import non_leaf_grad
from gradsan.source import files
from gradsan.watching import holders, members, snapshot, stacks
from gradsan.watching.guard import guarded
from gradsan.watching.visit import Check, Visit

WARNING = "The .grad attribute of a Tensor that is not a leaf"


class _Listener:
    """Stands as the pattern of a warnings filter, and never matches. Libraries copy and pickle those."""

    pattern = "(?!)"

    def __init__(self, check: "NonLeafGrad") -> None:
        self.check = check

    def match(self, text: str) -> None:
        if text.startswith(WARNING):
            self.check.heard(sys._getframe().f_back)  # noqa: SLF001

    def __reduce__(self) -> tuple[Any, ...]:
        return re.compile, (self.pattern,)


class NonLeafGrad(Check):
    def prepare(self) -> None:
        self.filter: Any = ("default", _Listener(self), UserWarning, None, 0)
        self.seen: set[Site] = set()

    def start(self) -> None:
        compiler.hide(_Listener.match)
        self._go_first()
        self.session.undo.callback(self._leave)

    def every_call(self, visit: Visit) -> None:
        if not warnings.filters or warnings.filters[0] is not self.filter:
            self._go_first()

    def _go_first(self) -> None:
        self._leave()
        warnings.filters.insert(0, self.filter)  # type: ignore[attr-defined]

    def _leave(self) -> None:
        if self.filter in warnings.filters:
            warnings.filters.remove(self.filter)  # type: ignore[attr-defined]

    @guarded
    def heard(self, frame: FrameType | None) -> None:
        while frame is not None and frame.f_code.co_name == "__torch_function__":  # such as a default device's
            frame = frame.f_back
        if frame is None or not stacks.is_users_frame(frame):
            return
        site = stacks.site_at(frame.f_code, frame.f_lasti)
        code = files.node_at(site)
        owner = non_leaf_grad.owner_in(code)
        if site in self.seen or (code and not owner):
            return
        self.seen.add(site)
        with nodes.unobserved():
            variables = frame.f_globals | members.frame_variables(frame)
            tensor = _evaluate(owner, variables) if owner else None
            graph = None
            if isinstance(tensor, torch.Tensor) and tensor.grad_fn is not None:
                taken = snapshot.take([tensor])
                taken.name_from(holders.search(stacks.users_frames(frame), holders.QUESTION))
                graph = taken.graph
            self.session.ledger.add(non_leaf_grad.finding(site, graph))


def _evaluate(node: ast.expr, variables: dict[str, Any]) -> object:
    """The value of a name, attribute or item, found without running any code."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub) and isinstance(node.operand, ast.Constant):
        return -node.operand.value if isinstance(node.operand.value, int) else None
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return None
    owner = _evaluate(node.value, variables)
    label = node.attr if isinstance(node, ast.Attribute) else _evaluate(node.slice, variables)
    if type(label) not in (str, int) or isinstance(owner, torch.Tensor):
        return None
    if isinstance(label, int) and label < 0:
        label += members.length(owner)
    found = members.members(owner, 1000)
    return next((item for _, name, item in found if type(name) is type(label) and name == label), None)

"""What each op saves for backward, by the names that users know."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from gradsan._torch import formulas
from gradsan.engine import composite_ops
from gradsan.engine.composite_ops import GENERAL_CALLS, SPECIAL_CALLS
from gradsan.model.words import listing

_NUMBERS_ARE_TENSORS = ("add", "sub", "mul", "div", "rsub")
_WRAPPED_NUMBER = (
    "A Python number is wrapped in a tensor and saved too, so that node also runs only once."
)
_INTERNAL = ("_", "fbgemm", "quantized", "cudnn", "miopen", "mkldnn")


@dataclass
class Op:
    name: str
    forms: list[tuple[str, str]] = field(default_factory=list)
    """For each way to call it: the nodes that it makes, and what they save; empty for nothing."""
    note: str = ""

    @property
    def saves_nothing(self) -> bool:
        return not any(saved for _, saved in self.forms)

    @property
    def summary(self) -> str:
        if self.saves_nothing:
            return "nothing"
        distinct = dict.fromkeys(saved or "nothing" for _, saved in self.forms)
        return " | ".join(distinct)

    def __str__(self) -> str:
        heading = self.name
        if self.saves_nothing:
            heading += " saves nothing, so any number of backward passes can go through it."
        lines = [heading]
        for made, saved in self.forms:
            lines.append(f"  {made}: saves {saved or 'nothing'}")
        if self.note:
            lines.append(f"  {self.note}")
        return "\n".join(lines)


@cache
def _primitives() -> dict[str, Op]:
    ops: dict[str, Op] = {}
    for primitive in formulas.primitives():
        wraps_numbers = primitive.name in _NUMBERS_ARE_TENSORS
        if wraps_numbers and primitive.overload.startswith("Scalar"):
            continue  # Python never gets to these
        op = ops.setdefault(primitive.name, Op(primitive.name))
        op.forms.append(_form_of(primitive))
        if wraps_numbers and primitive.saves:
            op.note = _WRAPPED_NUMBER
    return ops


def _form_of(primitive: formulas.Primitive) -> tuple[str, str]:
    node = primitive.node
    if primitive.overload:
        node += f" ({primitive.overload})"
    saved = []
    for slot, inputs in primitive.saves.items():
        saved.append(f"{slot} (if {inputs[0]} requires grad)" if inputs else slot)
    return node, ", ".join(saved)


def _function(name: str) -> Callable[..., Any] | None:
    for owner in (torch.nn.functional, torch, torch.Tensor):
        function: Callable[..., Any] | None = getattr(owner, name, None)
        if callable(function) and not isinstance(function, type):
            return function
    return None


def names() -> list[str]:
    """The ops that can be looked up. A composite among them may turn out to have no gradient."""
    composites = filter(_function, formulas.composites() | set(SPECIAL_CALLS))
    return sorted(filter(_is_for_users, {*composites, *_primitives()}))


def _is_for_users(name: str) -> bool:
    return not (name.startswith(_INTERNAL) or name.endswith("_") or "backward" in name)


def lookup(name: str) -> Op | None:
    if name in _primitives() and name not in SPECIAL_CALLS:
        return _primitives()[name]
    function = _function(name)
    if function is None or name not in names():
        return None
    for call in [SPECIAL_CALLS[name]] if name in SPECIAL_CALLS else GENERAL_CALLS:
        measured = composite_ops.measure(function, call)
        if measured is None:
            continue
        form = listing(measured.nodes, 8) or "no node", ", ".join(measured.saved)
        note = (
            f"Measured on CPU as {name}({composite_ops.describe_arguments(call)});"
            " other arguments or devices may take another route."
        )
        return Op(name, [form], note)
    return None

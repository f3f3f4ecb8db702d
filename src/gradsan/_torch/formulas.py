"""What PyTorch's primitive ops save, from its node classes and the formulas that it ships.

The formulas are in a YAML file. PyTorch does not depend on a YAML parser, so it is read by pattern.
"""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from gradsan._torch import saves

_COMMENT = re.compile(r"^\s*#.*\n", re.MULTILINE)
_START_OF_ENTRY = re.compile(r"^- name: ", re.MULTILINE)
_FORMULA = re.compile(r'^ +"?([\w, ]+)"?: *(.*(?:\n {6,}(?![\w, ]+:).*)*)', re.MULTILINE)
"""The names of some inputs, and their derivative, which may go on over further lines."""
_FORM_ONLY = r"\.(sym_|size|scalar_type|options|dim|layout|is_|device|numel|strides)"


class Primitive(NamedTuple):
    name: str
    overload: str
    node: str
    saves: dict[str, list[str]]
    """Each save, with the inputs of which one must require grad. With none, it is always saved."""


def primitives() -> Iterator[Primitive]:
    overloads: Counter[str] = Counter()
    for entry in _entries():
        signature, _, body = entry.partition("\n")
        formulas = _formulas(signature, body)
        if not formulas:
            continue
        name, _, overload = signature.partition("(")[0].strip("\"'").partition(".")
        stem = _stem_of_node(name)
        node = f"{stem}{overloads[stem]}"
        overloads[stem] += 1
        node_class = getattr(torch._C._functions, node, None)
        if node_class is not None:
            needs = {slot: _needed_by(slot, formulas) for slot in saves.slots(node_class)}
            yield Primitive(name, overload, node, needs)


def _entries() -> list[str]:
    spec = importlib.util.find_spec("torchgen")
    if spec is None or spec.origin is None:
        return []
    path = Path(spec.origin).parent / "packaged/autograd/derivatives.yaml"
    if not path.exists():
        return []
    text = _COMMENT.sub("", path.read_text("utf-8"))
    return _START_OF_ENTRY.split(text)[1:]


def _formulas(signature: str, body: str) -> dict[str, str]:
    parameters = signature.partition("(")[2].partition("->")[0]
    words = re.findall(r"\w+", parameters)
    formulas = {}
    for inputs, formula in _FORMULA.findall(body):
        if inputs.partition(",")[0] in words and formula.strip() != "non_differentiable":
            formulas[inputs] = formula
    return formulas


def _stem_of_node(op: str) -> str:
    """As PyTorch names them: `log_softmax` has the node LogSoftmaxBackward0."""
    stem = "".join(part.title() for part in op.split("_")) + "Backward"
    return stem.replace("ForwardBackward", "Backward")


def _needed_by(slot: str, formulas: dict[str, str]) -> list[str]:
    """PyTorch skips a save only if a single input's formula uses its values."""
    if len(formulas) == 1 or slot.startswith("result"):
        return []
    use_of_values = rf"\b{slot}\b(?!{_FORM_ONLY})"
    users = [inputs for inputs, formula in formulas.items() if re.search(use_of_values, formula)]
    return users if len(users) == 1 and "," not in users[0] else []


def composites() -> set[str]:
    """The ops that are made of others."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    return {
        name.removeprefix("aten::").partition(".")[0] for name in names if name.startswith("aten::")
    }

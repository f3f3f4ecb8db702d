"""What PyTorch's primitive ops save, from its node classes and the derivative formulas that it ships."""

import importlib.util
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from gradsan._torch import saves


class Primitive(NamedTuple):
    name: str
    overload: str
    node: str
    saves: dict[str, list[str]]
    """Each saved tensor, with the inputs of which one must require grad for it to be saved; none for always."""


def primitives() -> Iterator[Primitive]:
    spec = importlib.util.find_spec("torchgen")
    path = (
        Path(spec.origin).parent / "packaged/autograd/derivatives.yaml"
        if spec and spec.origin
        else None
    )
    text = path.read_text("utf-8") if path and path.exists() else ""
    numbers: Counter[str] = Counter()
    for entry in re.split(
        r"^- name: ", re.sub(r"^\s*#.*\n", "", text, flags=re.MULTILINE), flags=re.MULTILINE
    )[1:]:
        name, _, overload = entry.partition("(")[0].strip("\"'").partition(".")
        lines = re.findall(
            r'^ +"?([\w, ]+)"?: *(.*(?:\n {6,}(?![\w, ]+:).*)*)',
            entry.partition("\n")[2],
            re.MULTILINE,
        )
        inputs = re.findall(r"\w+", entry.partition("\n")[0].partition("(")[2].partition("->")[0])
        formulas = {
            k: f
            for k, f in lines
            if k.partition(",")[0] in inputs and f.strip() != "non_differentiable"
        }
        if not formulas:
            continue
        stem = "".join(part.title() for part in name.split("_"))
        stem = (stem + "Backward").replace("ForwardBackward", "Backward")
        node = f"{stem}{numbers[stem]}"
        numbers[stem] += 1
        if (node_class := getattr(torch._C._functions, node, None)) is not None:
            yield Primitive(
                name,
                overload,
                node,
                {slot: _needed_by(slot, formulas) for slot in saves.slots(node_class)},
            )


def _needed_by(slot: str, formulas: dict[str, str]) -> list[str]:
    """PyTorch skips a save only if a single input's formula uses its values."""
    values = rf"\b{slot}\b(?!\.(sym_|size|scalar_type|options|dim|layout|is_|device|numel|strides))"
    users = [inputs for inputs, formula in formulas.items() if re.search(values, formula)]
    conditional = (
        len(users) == 1 < len(formulas) and "," not in users[0] and not slot.startswith("result")
    )
    return users if conditional else []


def composites() -> set[str]:
    """The ops that are made of others."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    return {
        name.removeprefix("aten::").partition(".")[0] for name in names if name.startswith("aten::")
    }

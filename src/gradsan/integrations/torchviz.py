"""gradsan.make_dot(), for code that was written for torchviz."""

from collections.abc import Mapping, Sequence
from typing import Any

import graphviz
import torch

from gradsan._torch import hiding, nodes, saves, tensor_info
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.engine import arguments
from gradsan.model.graph import Save, State
from gradsan.report.text import printable

_NODE_STYLE = {
    "style": "filled",
    "shape": "box",
    "fontsize": "10",
    "height": "0.2",
    "fontname": "monospace",
}


def _label(*lines: str) -> str:
    return str(graphviz.nohtml("\\n".join(map(_escaped, lines))))


def _escaped(line: str) -> str:
    return printable(line).replace("&", "&amp;").replace("\\", "\\\\")


def _attribute_lines(node: LiveNode, saved: list[Save], longest: int) -> list[str]:
    attributes = {}
    for save in saved:
        state = "saved tensor" if save.state is State.LIVE else save.state.value
        attributes[save.name] = f"[{state}]"
    attributes |= saves.settings(node)
    lines = []
    for name, value in sorted(attributes.items()):
        if len(value) > longest:
            value = value[: max(longest - 3, 0)] + "..."
        lines.append(f"{name}: {value}")
    return lines


class _Builder:
    def __init__(self, names: dict[int, str]) -> None:
        self.names = names
        self.dot = graphviz.Digraph(node_attr=_NODE_STYLE)
        self.count = 0

    def add(self, *lines: str, **looks: str) -> str:
        self.count += 1
        self.dot.node(str(self.count), _label(*lines), **looks)
        return str(self.count)

    def tensor(self, tensor: torch.Tensor, colour: str, name: str = "") -> str:
        shape = "nested" if tensor.is_nested else ", ".join(map(str, tensor.shape))
        return self.add(name or self.names.get(id(tensor), ""), f"({shape})", fillcolor=colour)

    def node(self, node: LiveNode, show_attrs: bool, show_saved: bool, longest: int) -> str:
        if nodes.function_of(node) is not None:  # torchviz always shows a custom Function's
            show_saved = True
        saved = list(saves.read(node)) if show_attrs or show_saved else []
        lines = [type(node).__name__]
        if show_attrs:
            lines += _attribute_lines(node, [save for save, _ in saved], longest)
        box = self.add(*lines)
        if show_saved:
            for save, tensor in saved:
                self.dot.edge(box, self._save(save, tensor), dir="none")
        if type(node) is ACCUMULATE_GRAD:
            self.dot.edge(self.tensor(node.variable, "lightblue"), box)
        return box

    def _save(self, save: Save, tensor: torch.Tensor | None) -> str:
        if tensor is not None:
            return self.tensor(tensor, "orange", save.name)
        state = f"({save.state.value})"
        return self.add(save.name, state, fillcolor="orange", style="filled,dashed")

    def outputs(self, outputs: list[torch.Tensor]) -> list[tuple[torch.Tensor, str]]:
        """Draws them and the bases of those that are views. Gives each with its box."""
        shown = [(tensor, self.tensor(tensor, "darkolivegreen1")) for tensor in outputs]
        boxes = {id(tensor): box for tensor, box in shown}
        for view, box in list(shown):
            base = tensor_info.base_of(view)
            if base is view:
                continue
            if id(base) not in boxes:
                boxes[id(base)] = self.tensor(base, "darkolivegreen3")
                shown.append((base, boxes[id(base)]))
            self.dot.edge(boxes[id(base)], box, style="dotted")
        return shown


def make_dot(
    var: torch.Tensor | Sequence[torch.Tensor],
    params: Mapping[str, Any] | None = None,
    show_attrs: bool = False,
    show_saved: bool = False,
    max_attr_chars: int = 50,
) -> graphviz.Digraph:
    """Every node, unfolded. Leaves are blue, saves orange, outputs green and their bases darker."""
    given = var if isinstance(var, tuple | list) else [var]
    outputs = [arguments.tensor(output, "var") for output in given]
    builder = _Builder({id(value): str(name) for name, value in (params or {}).items()})
    with hiding.unobserved():
        shown = builder.outputs(outputs)
        roots = [(tensor.grad_fn, box) for tensor, box in shown if tensor.grad_fn is not None]
        boxes = {}
        for node in nodes.walk(root for root, _ in roots) or ():
            boxes[node] = builder.node(node, show_attrs, show_saved, max_attr_chars)
        for root, box in roots:
            builder.dot.edge(boxes[root], box)
        for node, box in boxes.items():
            for source, _ in node.next_functions:
                if source is not None:
                    builder.dot.edge(boxes[source], box)
    inches = max(12.0, 0.15 * len(builder.dot.body))
    builder.dot.graph_attr["size"] = f"{inches:g},{inches:g}"
    return builder.dot

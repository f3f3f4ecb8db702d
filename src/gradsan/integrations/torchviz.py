"""gradsan.make_dot(), for code that was written for torchviz."""

from collections.abc import Mapping, Sequence
from typing import Any

import graphviz
import torch

from gradsan._torch import nodes, saves
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.engine import arguments
from gradsan.model.graph import State
from gradsan.report.text import printable

_NODE_STYLE = {
    "style": "filled",
    "shape": "box",
    "fontsize": "10",
    "height": "0.2",
    "fontname": "monospace",
}


def _label(*lines: str) -> str:
    return str(
        graphviz.nohtml(
            "\\n".join(
                printable(line).replace("&", "&amp;").replace("\\", "\\\\") for line in lines
            )
        )
    )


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

    def node(self, node: LiveNode, show_attrs: bool, show_saved: bool, most: int) -> str:
        show_saved |= nodes.function_of(node) is not None  # as torchviz does
        saved = list(saves.read(node)) if show_attrs or show_saved else []
        lines = [type(node).__name__]
        if show_attrs:
            states = {
                save.name: "saved tensor" if save.state is State.LIVE else save.state.value
                for save, _ in saved
            }
            shown = {name: f"[{state}]" for name, state in states.items()} | saves.settings(node)
            lines += [
                f"{k}: {v if len(v) <= most else v[: max(most - 3, 0)] + '...'}"
                for k, v in sorted(shown.items())
            ]
        own = self.add(*lines)
        for save, tensor in saved if show_saved else ():
            if tensor is not None:
                self.dot.edge(own, self.tensor(tensor, "orange", save.name), dir="none")
            else:
                gone = self.add(
                    save.name, f"({save.state.value})", fillcolor="orange", style="filled,dashed"
                )
                self.dot.edge(own, gone, dir="none")
        if type(node) is ACCUMULATE_GRAD:
            self.dot.edge(self.tensor(node.variable, "lightblue"), own)
        return own


def make_dot(
    var: torch.Tensor | Sequence[torch.Tensor],
    params: Mapping[str, Any] | None = None,
    show_attrs: bool = False,
    show_saved: bool = False,
    max_attr_chars: int = 50,
) -> graphviz.Digraph:
    """Every node, unfolded: leaves blue, saved tensors orange, outputs green and the bases of views dark green."""
    outputs = [
        arguments.tensor(one, "var") for one in (var if isinstance(var, tuple | list) else [var])
    ]
    builder = _Builder({id(value): str(name) for name, value in (params or {}).items()})
    with nodes.unobserved():
        shown = [(tensor, builder.tensor(tensor, "darkolivegreen1")) for tensor in outputs]
        drawn = {id(tensor): name for tensor, name in shown}
        for view, name in list(shown):
            if (base := nodes.base_of(view)) is not view:
                if id(base) not in drawn:
                    drawn[id(base)] = builder.tensor(base, "darkolivegreen3")
                    shown.append((base, drawn[id(base)]))
                builder.dot.edge(drawn[id(base)], name, style="dotted")
        roots = [(tensor.grad_fn, name) for tensor, name in shown if tensor.grad_fn is not None]
        found = nodes.walk(root for root, _ in roots) or {}
        names = {node: builder.node(node, show_attrs, show_saved, max_attr_chars) for node in found}
        builder.dot.edges((names[root], name) for root, name in roots)
        for node, name in names.items():
            builder.dot.edges(
                (names[source], name) for source, _ in node.next_functions if source is not None
            )
    inches = max(12.0, 0.15 * len(builder.dot.body))
    builder.dot.graph_attr["size"] = f"{inches:g},{inches:g}"
    return builder.dot

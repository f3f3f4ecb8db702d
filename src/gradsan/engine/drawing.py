"""gradsan.draw()."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from gradsan._torch import hiding
from gradsan.engine import arguments, graph_nodes
from gradsan.model.graph import Graph
from gradsan.model.holder import Holder
from gradsan.model.picture import Box, Picture
from gradsan.observe.graph import attribution, snapshot
from gradsan.observe.heap import models
from gradsan.report import dot
from gradsan.report.pictures.overview import overview
from gradsan.report.text import printable
from gradsan.session import current

MOST_NODES = 300_000
_NOTABLE_MARKS = ("shared", "freed", "modified", "fails")


class Drawing:
    """A picture of a graph. It shows in a notebook, and keeps no tensor alive."""

    def __init__(self, picture: Picture) -> None:
        self._picture = picture

    def save(self, path: str | os.PathLike[str]) -> None:
        """As .svg, .png, .dot or .html, by the name's ending."""
        form = Path(path).suffix.lower().removeprefix(".")
        if form in ("svg", "png"):
            data = dot.lay_out(self._picture, form)
        elif form == "dot":
            data = dot.to_dot(self._picture).encode()
        elif form == "html":
            from gradsan.report import page

            data = page.picture_page(self._picture).encode()
        else:
            raise ValueError(
                f"cannot tell the format of {os.fspath(path)!r}:"
                " end it in .svg, .png, .dot or .html"
            )
        Path(path).write_bytes(data)

    def _repr_svg_(self) -> str | None:
        return dot.to_svg(self._picture) if dot.can_lay_out() else None

    def __repr__(self) -> str:
        lines = [self._picture.caption, *map(_line_of, self._picture.boxes)]
        if not dot.can_lay_out():
            lines.append(dot.NEEDS_LAYOUT)
        return "\n".join(map(printable, lines))


def _line_of(box: Box) -> str:
    marks = [mark.upper() for mark in box.marks if mark in _NOTABLE_MARKS]
    parts = [f"  {box.title}", box.op, box.shape, box.place, box.band, *marks]
    return "  ".join(filter(None, parts))


def _flattened(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, tuple | list):
        yield value
        return
    for item in value:
        yield from _flattened(item)


def draw(*tensors: torch.Tensor, model: torch.nn.Module | None = None) -> Drawing:
    """The graphs of these tensors, with what they share and what is freed.

    `model` names and folds its modules.
    """
    known = models.Models() if model is None else models.given(arguments.model(model))
    outputs = arguments.tensors(list(_flattened(tensors)), "tensors")
    with hiding.unobserved():
        try:
            taken = snapshot.take(outputs, limit=MOST_NODES)
        except OverflowError as error:
            raise ValueError(
                f"{error}, too many to draw; draw a tensor from earlier in it"
            ) from None
        taken.name_from(graph_nodes.callers_heap())
        if model is not None:
            _name_parameters(taken.graph, model)
        is_inferred = attribution.attribute(taken, known)
        session = current.session()
        step = session.history.step + 1 if session else None
        picture = overview(taken.graph, step, modules_inferred=is_inferred)
        for path, module in known.modules.items():
            if path:
                picture.classes[".".join(path)] = type(module).__name__
        return Drawing(picture)


def _name_parameters(graph: Graph, model: torch.nn.Module) -> None:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for node in graph.nodes:
        if node.leaf and node.leaf.identity in names:
            node.holders = (Holder(names[node.leaf.identity]),)

"""gradsan.draw()."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch

from gradsan._torch import nodes
from gradsan.engine import arguments, graph_nodes
from gradsan.model.holder import Holder
from gradsan.model.picture import Picture
from gradsan.observe.graph import attribution, snapshot
from gradsan.observe.heap import models
from gradsan.report import dot
from gradsan.report.pictures.overview import overview
from gradsan.report.text import printable
from gradsan.session import current

MOST_NODES = 300_000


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
                f"cannot tell the format of {os.fspath(path)!r}: end it in .svg, .png, .dot or .html"
            )
        Path(path).write_bytes(data)

    def _repr_svg_(self) -> str | None:
        return dot.to_svg(self._picture) if dot.can_lay_out() else None

    def __repr__(self) -> str:
        rows = [
            "  ".join(
                filter(
                    None,
                    [
                        f"  {box.title}",
                        box.op,
                        box.shape,
                        box.place,
                        box.band,
                        *_notable(box.marks),
                    ],
                )
            )
            for box in self._picture.boxes
        ]
        return "\n".join(
            map(
                printable,
                [self._picture.caption, *rows, *[dot.NEEDS_LAYOUT] * (not dot.can_lay_out())],
            )
        )


def _notable(marks: list[str]) -> list[str]:
    return [mark.upper() for mark in marks if mark in ("shared", "freed", "modified", "fails")]


def _flattened(value: object) -> list[object]:
    items = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, tuple | list)
        else None
    )
    return [value] if items is None else [inner for item in items for inner in _flattened(item)]


def draw(*tensors: torch.Tensor, model: torch.nn.Module | None = None) -> Drawing:
    """The graphs of these tensors, with what they share and what is freed. `model` names and folds its modules."""
    known = models.Models() if model is None else models.given(arguments.model(model))
    outputs = arguments.tensors(_flattened(tensors), "tensors")
    with nodes.unobserved():
        try:
            taken = snapshot.take(outputs, limit=MOST_NODES)
        except OverflowError as error:
            raise ValueError(
                f"{error}, too many to draw; draw a tensor from earlier in it"
            ) from None
        taken.name_from(graph_nodes.callers_heap())
        names = (
            {id(parameter): name for name, parameter in model.named_parameters()}
            if model is not None
            else {}
        )
        for node in taken.graph.nodes:
            if node.leaf and node.leaf.identity in names:
                node.holders = (Holder(names[node.leaf.identity]),)
        is_inferred, session = attribution.attribute(taken, known), current.session()
        step = session.history.step + 1 if session else None
        picture = overview(taken.graph, step, modules_inferred=is_inferred)
        picture.classes = {
            ".".join(path): type(module).__name__ for path, module in known.modules.items() if path
        }
        return Drawing(picture)

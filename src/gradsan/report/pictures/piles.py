"""The picture of a leak."""

from itertools import chain

from gradsan.model.graph import Graph, Node
from gradsan.model.picture import Picture
from gradsan.model.site import Site
from gradsan.model.words import count
from gradsan.report.pictures.groups import Group
from gradsan.report.pictures.overview import step_bands
from gradsan.report.pictures.sketch import Replay, Sketch


def pile(
    graph: Graph, rounds: dict[int, list[Node]], unit: str, name: str, kept: Site | None
) -> Picture:
    """The oldest and the newest round, those between them folded, and what holds them.

    `unit` is the word for a round, such as "step".
    """
    band_of: dict[Node, str] = {}
    bands: dict[str, list[list[Node]]] = {}
    for number, band in step_bands(set(rounds), last=1, unit=unit).items():
        bands.setdefault(band, []).append(rounds[number])
        band_of.update(dict.fromkeys(rounds[number], band))
    sketch = Sketch(graph, Replay(), lambda node: band_of.get(node, ""))
    holder = sketch.event(name, kept, "", "keeps them all alive, and grows", "fault")
    for graphs in bands.values():
        nodes = sorted(chain.from_iterable(graphs), key=lambda node: node.sequence)
        title = "its graph" if len(graphs) == 1 else f"{len(graphs):,} graphs"
        box = sketch.add(Group(nodes, title))
        # The details of the last node say little about a whole graph.
        box.op = box.shape = box.place = box.source = ""
    for index in sorted({sketch.box_of[root] for root in graph.root_nodes}):
        sketch.join(index, holder, "fault")
    return sketch.finish(
        "Each tensor that is kept holds the whole graph that it was computed by."
        f" This is what was held after {count(len(rounds), unit)}, when gradsan looked."
    )

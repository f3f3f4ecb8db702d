"""The picture of a leak."""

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
    """The oldest and the newest round, those between them folded, and what holds them. `unit` is a round's name."""
    names = step_bands(set(rounds), last=1, unit=unit)
    band_of = {node: names[number] for number, nodes in rounds.items() for node in nodes}
    sketch = Sketch(graph, Replay(), lambda node: band_of.get(node, ""))
    holder = sketch.event(name, kept, "", "keeps them all alive, and grows", "fault")
    bands: dict[str, list[int]] = {}
    for number, band in names.items():
        bands.setdefault(band, []).append(number)
    for numbers in bands.values():
        nodes = sorted(
            (node for number in numbers for node in rounds[number]), key=lambda node: node.sequence
        )
        box = sketch.add(
            Group(nodes, "its graph" if len(numbers) == 1 else f"{len(numbers):,} graphs")
        )
        box.op = box.shape = box.place = box.source = (
            ""  # those of its last node say little about a whole graph
        )
    for index in sorted({sketch.box_of[root] for root in graph.root_nodes}):
        sketch.join(index, holder, "fault")
    return sketch.finish(
        "Each tensor that is kept holds the whole graph that it was computed by."
        f" This is what was held after {count(len(rounds), unit)}, when gradsan looked."
    )

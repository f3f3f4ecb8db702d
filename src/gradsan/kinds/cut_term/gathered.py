"""Whether a whole operand of the loss came through a collective, and so has no graph."""

from collections.abc import Iterator

from gradsan.model.events import Call, Cut
from gradsan.model.graph import Graph, Node


def operands(graph: Graph, call: Call) -> Iterator[tuple[Cut, Node]]:
    """The gathers that are a whole side of the loss, each with the node that it feeds."""
    gathers = {cut for cut in call.cuts if cut.reason == "gather"}
    takers = [node for node in graph.nodes if not gathers.isdisjoint(node.cuts)]
    for cut in gathers:
        local = [node for node in graph.nodes if node.sequence in cut.terms]
        if not _has_live_side(graph, local, takers):
            yield cut, next(node for node in takers if cut in node.cuts)


def _has_live_side(graph: Graph, local: list[Node], takers: list[Node]) -> bool:
    """Whether this rank's own part, with its graph, is also compared with something.

    Gathered negatives beside it are often intended. A penalty on the part alone does not count: it
    meets other values only once it is a single number.
    """
    derived = set(graph.above(local, lambda node: node.shape != ()))
    if not derived.isdisjoint(takers):
        return True
    for node in derived.difference(local):
        inputs = graph.inputs_of(node)
        meets_another_value = not derived.issuperset(inputs)
        if meets_another_value and any(operand.shape != () for operand in inputs):
            return True
    return False

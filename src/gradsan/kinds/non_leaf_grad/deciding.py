"""What a tensor is for, whose .grad was read though it is no leaf."""

from typing import Literal

from gradsan.model.graph import Graph

Purpose = Literal["updated", "trained", "inspected"]
_MOST_SETUP_NODES = 6


def purpose(graph: Graph | None) -> Purpose:
    if graph is None:
        return "inspected"
    if _comes_from_a_gradient(graph):
        return "updated"
    return "trained" if _stands_for_its_leaf(graph) else "inspected"


def _comes_from_a_gradient(graph: Graph) -> bool:
    """As `w = w - lr * w.grad` does."""
    return any(
        cut.reason == "gradient" for node in graph.nodes[:_MOST_SETUP_NODES] for cut in node.cuts
    )


def _stands_for_its_leaf(graph: Graph) -> bool:
    """Whether it is a few ops away from one leaf, which is out of the program's reach."""
    leaves = [node for node in graph.nodes if node.leaf]
    return len(leaves) == 1 and len(graph.nodes) <= _MOST_SETUP_NODES and not leaves[0].holders

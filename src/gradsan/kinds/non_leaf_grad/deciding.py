"""Why the program reads the .grad of a tensor that is not a leaf."""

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
    """True after `w = w - lr * w.grad`."""
    for node in graph.nodes[:_MOST_SETUP_NODES]:
        if any(cut.reason == "gradient" for cut in node.cuts):
            return True
    return False


def _stands_for_its_leaf(graph: Graph) -> bool:
    """True for `torch.randn(3, requires_grad=True) * 0.01`: no variable holds its only leaf."""
    leaves = [node for node in graph.nodes if node.leaf]
    return len(leaves) == 1 and len(graph.nodes) <= _MOST_SETUP_NODES and not leaves[0].holders

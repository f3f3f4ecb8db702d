"""The shape of a loss: which part of its graph adds up terms, and where constants go into it."""

from collections.abc import Callable, Iterable

from gradsan.model.events import Call
from gradsan.model.graph import LINEAR_OPS, SUMS, VIEW_OPS, Graph, Leaf, Node

_KEEPS_A_WEIGHT = VIEW_OPS | {"ToCopy"}


def is_linear(node: Node) -> bool:
    if (op := node.op) in LINEAR_OPS or op in VIEW_OPS:
        return True
    scaled = op in ("Mul", "Div", "Dot") and node.inputs.count(None) == len(node.inputs) - 1
    return scaled and (op != "Div" or node.inputs[0] is not None)


def top(graph: Graph) -> list[Node]:
    """The sums and scalings at the top of a loss, and the terms that they take."""
    return graph.below(graph.root_nodes, is_linear)


def is_weight(leaf: Leaf) -> bool:
    return leaf.is_parameter or bool(leaf.optimizers)


def users(graph: Graph, wanted: Callable[[Leaf], bool]) -> set[Node]:
    """The ops that compute with these leaves, as a layer does with its weights."""

    def is_passed_on(node: Node) -> bool:
        return bool(node.leaf) or node.op in _KEEPS_A_WEIGHT

    leaves = [node for node in graph.nodes if node.leaf and wanted(node.leaf)]
    return {node for node in graph.above(leaves, is_passed_on) if not is_passed_on(node)}


def feeds_a_layer(
    graph: Graph, joins: Iterable[Node], wanted: Callable[[Leaf], bool] = is_weight
) -> bool:
    """Whether what goes into these nodes is the input of a layer, and not only a part of the loss."""
    joins = list(joins)
    lines = {node.stack for node in joins}
    same_call = [
        node for node in graph.below(joins, lambda node: node.stack in lines) if node.stack in lines
    ]
    return not users(graph, wanted).isdisjoint(graph.above(same_call[: 4 * len(joins)]))


def joins_of(graph: Graph, producer: Call) -> list[Node]:
    """The nodes that took, as a constant, something computed from the gradient that a call gave."""
    return [node for node in graph.nodes if any(cut.call is producer for cut in node.cuts)]


def as_term(graph: Graph, joins: list[Node]) -> Node | None:
    terms = set(top(graph))
    return next((node for node in joins if node in terms and node.op in SUMS), None)


def as_quantity(graph: Graph, joins: list[Node]) -> Node | None:
    """The node that adds it to something, if it is never used as new data or new weights for a model."""
    sums = [node for node in joins if node.op in SUMS]
    return sums[0] if sums and not feeds_a_layer(graph, joins) else None

"""The shape of a loss: which part of its graph adds up terms, and where constants go into it.

A join is a node that takes a constant, a value without a graph, as one of its operands.
"""

from collections.abc import Callable, Iterable

from gradsan.model.events import Call
from gradsan.model.graph import LINEAR_OPS, SUMS, VIEW_OPS, Graph, Leaf, Node

_VIEWS_AND_CASTS = VIEW_OPS | {"ToCopy"}
_MOST_NODES_PER_LAYER = 4


def is_linear(node: Node) -> bool:
    op = node.op
    if op in LINEAR_OPS or op in VIEW_OPS:
        return True
    if op not in ("Mul", "Div", "Dot"):
        return False
    if op == "Div" and node.inputs[:1] == (None,):  # constant / x
        return False
    operands_with_graph = len(node.inputs) - node.inputs.count(None)
    return operands_with_graph == 1


def top(graph: Graph) -> list[Node]:
    """The sums and scalings at the top of a loss, and the terms that they take."""
    return graph.below(graph.root_nodes, is_linear)


def is_scalar(node: Node) -> bool:
    return node.shape in ((), (1,))


def is_trained(leaf: Leaf) -> bool:
    """Whether an optimizer holds the leaf, or something has changed it."""
    return bool(leaf.optimizers) or leaf.moved


def is_weight(leaf: Leaf) -> bool:
    return leaf.is_parameter or bool(leaf.optimizers)


def users(graph: Graph, wanted: Callable[[Leaf], bool]) -> set[Node]:
    """The ops that compute with the wanted leaves, as a layer does with its weights."""
    leaves = [node for node in graph.nodes if node.leaf and wanted(node.leaf)]
    return {node for node in graph.above(leaves, _only_passes_on) if not _only_passes_on(node)}


def _only_passes_on(node: Node) -> bool:
    return node.leaf is not None or node.op in _VIEWS_AND_CASTS


def feeds_a_layer(
    graph: Graph, joins: Iterable[Node], wanted: Callable[[Leaf], bool] = is_weight
) -> bool:
    """Whether what goes into these nodes is the input of a layer, and not only part of the loss."""
    joins = list(joins)
    lines = {node.stack for node in joins}
    # One call of a layer makes several nodes, and the one with the weight may be below the join.
    below = graph.below(joins, lambda node: node.stack in lines)
    same_call = [node for node in below if node.stack in lines]
    nearest = same_call[: _MOST_NODES_PER_LAYER * len(joins)]
    return not users(graph, wanted).isdisjoint(graph.above(nearest))


def joins_of(graph: Graph, producer: Call) -> list[Node]:
    """The nodes that took, as a constant, something computed from the gradient that a call gave."""
    return [node for node in graph.nodes if any(cut.call is producer for cut in node.cuts)]


def as_term(graph: Graph, joins: list[Node]) -> Node | None:
    """The join that adds its constant to the loss as one of the terms."""
    terms = set(top(graph))
    for node in joins:
        if node in terms and node.op in SUMS:
            return node
    return None


def as_quantity(graph: Graph, joins: list[Node]) -> Node | None:
    """The join that adds the constant to something, if no layer takes it as data or weights."""
    sums = [node for node in joins if node.op in SUMS]
    if sums and not feeds_a_layer(graph, joins):
        return sums[0]
    return None

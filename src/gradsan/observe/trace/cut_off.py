"""What lies under a tensor in its graph, and is therefore lost when its value is cut off."""

from collections.abc import Iterable

import torch

from gradsan._torch import nodes, tensor_info
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Waypoint
from gradsan.model.graph import LINEAR_OPS, VIEW_OPS, op_of
from gradsan.observe.graph.numbering import Numbering
from gradsan.observe.graph.records import stack_of

_MOST_NODES = 50_000
"""A walk of more would stall the op that cuts."""
_MOST_TERMS = 24
"""Without it, each `x + x` in a chain would double the number of terms."""
_ADDS_OR_SCALES = LINEAR_OPS | VIEW_OPS | {"Mul", "Div"}
_LEAVES = "gradsan.leaves"
"""The key in a node's metadata for the ids of the leaves under it."""


def terms_under(tensors: Iterable[torch.Tensor], numbering: Numbering) -> frozenset[float]:
    """The sequence numbers of their nodes, and of the nodes that these only add up or scale."""
    terms = [node for node in map(nodes.settled_grad_fn, tensors) if node is not None]
    for node in terms:
        op = op_of(node.name())
        if len(terms) >= _MOST_TERMS or op not in _ADDS_OR_SCALES:
            continue
        inputs = nodes.inputs_of(node)
        if len(inputs) == 1 or op in LINEAR_OPS:  # a product of two graphs is no mere scaling
            terms += inputs
    return frozenset(map(numbering.sequence, nodes.without_leaves(terms)))


def path_down(tensor: torch.Tensor, numbering: Numbering) -> tuple[Waypoint, ...]:
    """Along the inputs with the most leaves under them, which `leaves_under` must have counted."""
    path: list[Waypoint] = []
    node = nodes.settled_grad_fn(tensor)
    while node is not None and type(node) is not ACCUMULATE_GRAD and len(path) < _MOST_TERMS:
        sequence = numbering.sequence(node)
        path.append(Waypoint(node.name(), sequence, stack_of(node), nodes.output_shape(node)))
        node = max(nodes.inputs_of(node), key=_count_of_leaves, default=None)
    return tuple(path)


def _count_of_leaves(node: LiveNode) -> int:
    return len(node.metadata.get(_LEAVES, ()))


def leaves_under(tensors: Iterable[torch.Tensor]) -> frozenset[int]:
    return _union([_leaves_of_tensor(tensor) for tensor in tensors])


def _leaves_of_tensor(tensor: torch.Tensor) -> frozenset[int]:
    base = tensor_info.base_of(tensor)
    node = nodes.settled_grad_fn(tensor) or base.grad_fn  # a view made under no_grad has no node
    if node is not None:
        return _leaves_of_node(node)
    leaf = base if base.requires_grad else tensor
    return frozenset({id(leaf)})


def _leaves_of_node(root: LiveNode) -> frozenset[int]:
    """The answer is kept on each node, so a cut in each round of a loop walks only what is new."""
    pending = [root]
    for _ in range(_MOST_NODES):
        node = pending[-1]
        if _LEAVES not in node.metadata:
            inputs = nodes.inputs_of(node)
            unknown = [other for other in inputs if _LEAVES not in other.metadata]
            if unknown:
                pending += unknown
                continue
            if type(node) is ACCUMULATE_GRAD:
                node.metadata[_LEAVES] = frozenset({id(node.variable)})
            else:
                node.metadata[_LEAVES] = _union([other.metadata[_LEAVES] for other in inputs])
        if pending.pop() is root:
            break
    leaves: frozenset[int] = root.metadata.setdefault(_LEAVES, frozenset())
    return leaves


def _union(sets: list[frozenset[int]]) -> frozenset[int]:
    """Gives one of the sets if it holds all the others, so that a chain of nodes shares one."""
    largest = max(sets, key=len, default=frozenset())
    for other in sets:
        if other is not largest and not other <= largest:
            return largest.union(*sets)
    return largest

"""Which op of a forward pass gave a NaN or an infinity, as far as its graph's saves prove it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.nodes import LiveNode
from gradsan.model.events import NonFinite
from gradsan.model.graph import op_of
from gradsan.observe.graph.backward import Backward
from gradsan.observe.nonfinite.values import (
    Index,
    describe_operand,
    first_nonfinite,
    has_nonfinite,
    word_for,
)

_SAVE_THEIR_INPUT: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "Log": torch.log,
    "Log2": torch.log2,
    "Log10": torch.log10,
    "Log1P": torch.log1p,
    "Acos": torch.acos,
    "Asin": torch.asin,
    "Atanh": torch.atanh,
    "Acosh": torch.acosh,
}
"""Each with the function that computes its result again."""
_SAVE_THEIR_RESULT = frozenset({"Sqrt", "Rsqrt", "Exp", "Reciprocal", "Softmax"})
_LABELS = {"self": "the input", "result": "the result", "other": "the second operand"}


class Origin(NamedTuple):
    """A node whose op was given finite values, and gave a NaN or an infinity."""

    node: LiveNode
    value: str
    operands: list[str]


def saved_by(node: LiveNode) -> dict[str, torch.Tensor]:
    tensors = {}
    for save, tensor in saves.read(node, probe=False):
        if tensor is not None and nodes.has_plain_data(tensor):
            tensors[save.name] = tensor.detach()
    return tensors


def describe_saves(node: LiveNode, shape: torch.Size, index: Index) -> list[str]:
    phrases = []
    for name, tensor in saved_by(node).items():
        phrases += describe_operand(_LABELS.get(name, f"`{name}`"), tensor, shape, index)
    if index:
        phrases.append(f"the index is {list(index)}")
    return phrases


def explain_loss(backward: Backward) -> NonFinite | None:
    """Before the call runs. None if the graph does not prove which op it was."""
    origin = find_origin(backward.roots)
    if origin is None:
        return None
    index = backward.numbers[origin.node]
    return NonFinite(backward.call, index, origin.value, origin.operands, in_forward=True)


def find_origin(roots: list[LiveNode]) -> Origin | None:
    """Only what leads to the first saved NaN counts, since an infinity elsewhere may be a mask."""
    first = first_to_save_nan(roots)
    if first is not None:
        roots = [first]
    origins = filter(None, map(_as_origin, _oldest_first(roots)))
    return min(origins, key=lambda origin: origin.value != "NaN", default=None)


def first_to_save_nan(roots: list[LiveNode]) -> LiveNode | None:
    for node in _oldest_first(roots):
        for tensor in saved_by(node).values():
            if tensor.isnan().any():
                return node
    return None


def _oldest_first(roots: list[LiveNode]) -> list[LiveNode]:
    return sorted(nodes.walk(roots) or (), key=nodes.sequence)


def _as_origin(node: LiveNode) -> Origin | None:
    result = _result_if_given_finite(node)
    index = first_nonfinite(result)
    if result is None or index is None:
        return None
    return Origin(node, word_for(result, index), describe_saves(node, result.shape, index))


def _result_if_given_finite(node: LiveNode) -> torch.Tensor | None:
    op = op_of(node.name())
    if op not in _SAVE_THEIR_RESULT:
        return _recomputed_if_given_finite(node)
    if not _inputs_are_finite(node):
        return None
    return saved_by(node).get("result")


def _recomputed_if_given_finite(node: LiveNode) -> torch.Tensor | None:
    op = op_of(node.name())
    if op not in _SAVE_THEIR_INPUT and op not in ("Div", "Pow"):
        return None
    inputs = saved_by(node)
    result = inputs.pop("result", None)
    if any(map(has_nonfinite, inputs.values())):
        return None
    if op == "Div":
        if "other" not in inputs:
            return None
        return inputs.get("self", 1) / inputs["other"]
    if "self" not in inputs:
        return None
    if op != "Pow":
        return _SAVE_THEIR_INPUT[op](inputs["self"])
    if result is None:
        result = inputs["self"] ** saves.exponent(node)
    return result


def _inputs_are_finite(node: LiveNode) -> bool:
    """Follows the inputs down to ops that have saved tensors, and looks at those."""
    pending = [other for other, _ in nodes.edges(node)]
    visited = set()
    while pending:
        other = pending.pop()
        if other is None or isinstance(other, nodes.CustomNode):
            return False  # a constant, or code that cannot be seen into, may hold anything
        if other in visited:
            continue
        visited.add(other)
        is_leaf = type(other) is nodes.ACCUMULATE_GRAD
        tensors = [other.variable] if is_leaf else list(saved_by(other).values())
        if any(map(has_nonfinite, tensors)) or has_nonfinite(_recomputed_if_given_finite(other)):
            return False
        if not tensors:
            pending += [below for below, _ in nodes.edges(other)]
    return True

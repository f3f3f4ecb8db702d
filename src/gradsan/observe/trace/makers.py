"""Which op of a forward pass made a NaN or an infinity, as far as the tensors that its graph saved can prove it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gradsan._torch import nodes, saves
from gradsan._torch.nodes import LiveNode
from gradsan.model.events import NonFinite
from gradsan.model.graph import op_of
from gradsan.observe.graph.backward import Backward
from gradsan.observe.trace.births import described, first_bad

_OF_INPUT: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "Log": torch.log,
    "Log2": torch.log2,
    "Log10": torch.log10,
    "Log1P": torch.log1p,
    "Acos": torch.acos,
    "Asin": torch.asin,
    "Atanh": torch.atanh,
    "Acosh": torch.acosh,
}
"""Ops that save their input, so that their result can be computed again."""
_SAVE_RESULT = frozenset({"Sqrt", "Rsqrt", "Exp", "Reciprocal", "Softmax"})
_LABELS = {"self": "the input", "result": "the result", "other": "the second operand"}


class Maker(NamedTuple):
    node: LiveNode
    value: str
    operands: list[str]


def saved(node: LiveNode) -> dict[str, torch.Tensor]:
    found = saves.read(node, probe=False)
    return {
        save.name: one.detach()
        for save, one in found
        if one is not None and nodes.has_plain_data(one)
    }


def operands(node: LiveNode, shape: torch.Size, index: tuple[int, ...]) -> list[str]:
    values = []
    for name, tensor in saved(node).items():
        values += described(_LABELS.get(name, f"`{name}`"), tensor, shape, index)
    if index:
        values.append(f"the index is {list(index)}")
    return values


def of_loss(backward: Backward) -> NonFinite | None:
    """Before the call runs. None if the graph does not prove which op it was."""
    maker = find(backward.roots)
    if maker is None:
        return None
    return NonFinite(
        backward.call, backward.numbers[maker.node], maker.value, maker.operands, in_forward=True
    )


def find(roots: list[LiveNode]) -> Maker | None:
    """Only what leads to the first saved NaN counts, since an infinity elsewhere may be a mask."""
    holder = first_holder(roots)
    makers = [
        maker for node in _oldest_first([holder] if holder else roots) if (maker := _as_maker(node))
    ]
    return min(makers, key=lambda maker: maker.value != "NaN", default=None)


def first_holder(roots: list[LiveNode]) -> LiveNode | None:
    """The oldest node that has saved a NaN."""
    return next(
        (
            node
            for node in _oldest_first(roots)
            if any(one.isnan().any() for one in saved(node).values())
        ),
        None,
    )


def _oldest_first(roots: list[LiveNode]) -> list[LiveNode]:
    return sorted(nodes.walk(roots) or (), key=nodes.sequence)


def _as_maker(node: LiveNode) -> Maker | None:
    result = _result_if_given_finite(node)
    index = first_bad(result)
    if result is None or index is None:
        return None
    return Maker(
        node, "NaN" if result[index].isnan() else "infinite", operands(node, result.shape, index)
    )


def _result_if_given_finite(node: LiveNode) -> torch.Tensor | None:
    op = op_of(node.name())
    if op in _SAVE_RESULT:
        return saved(node).get("result") if _inputs_are_finite(node) else None
    if op not in _OF_INPUT and op not in ("Div", "Pow"):
        return None
    tensors = saved(node)
    if any(first_bad(one) is not None for name, one in tensors.items() if name != "result"):
        return None
    if op == "Div":
        return tensors.get("self", 1) / tensors["other"] if "other" in tensors else None
    if "self" not in tensors:
        return None
    if op == "Pow":
        return tensors.get("result", tensors["self"] ** saves.exponent(node))
    return _OF_INPUT[op](tensors["self"])


def _inputs_are_finite(node: LiveNode) -> bool:
    """Follows them down to ops whose saved tensors are. A constant or compiled code on the way may hide anything."""
    pending = [other for other, _ in nodes.edges(node)]
    visited = set()
    while pending:
        other = pending.pop()
        if other is None or isinstance(other, nodes.CustomNode):
            return False
        if other in visited:
            continue
        visited.add(other)
        tensors = (
            [other.variable]
            if type(other) is nodes.ACCUMULATE_GRAD
            else list(saved(other).values())
        )
        if any(first_bad(one) is not None for one in tensors) or _gives_bad_result(other):
            return False
        if not tensors:
            pending += [below for below, _ in nodes.edges(other)]
    return True


def _gives_bad_result(node: LiveNode) -> bool:
    return (
        op_of(node.name()) not in _SAVE_RESULT
        and first_bad(_result_if_given_finite(node)) is not None
    )

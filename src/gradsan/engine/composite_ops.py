"""What an op that is made of others saves. It has to be run to be known."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gradsan._torch import saves, tensor_info
from gradsan.compat import ignoring_warnings
from gradsan.observe.graph import snapshot

# Arguments to try. A tuple stands for a tensor of that shape.
_MATRIX = (4, 4)
_VECTOR = (4,)
_IMAGE = (2, 4, 4, 4)
_LABELS = "labels"
GENERAL_CALLS: list[tuple[Any, ...]] = [
    (_MATRIX,),
    (_MATRIX, _MATRIX),
    (_MATRIX, 1),
    (_MATRIX, 0, 1),
    (_MATRIX, [4, 4]),
    (_MATRIX, _MATRIX, _MATRIX),
    ([_MATRIX, _MATRIX],),
]
SPECIAL_CALLS: dict[str, tuple[Any, ...]] = {
    "linear": (_MATRIX, _MATRIX, _VECTOR),
    "bilinear": (_MATRIX, _MATRIX, (4, 4, 4), _VECTOR),
    "conv1d": ((2, 4, 4), (4, 4, 1), _VECTOR),
    "conv2d": (_IMAGE, (4, 4, 1, 1), _VECTOR),
    "conv3d": ((2, 4, 4, 4, 4), (4, 4, 1, 1, 1), _VECTOR),
    "conv_transpose1d": ((2, 4, 4), (4, 4, 1), _VECTOR),
    "conv_transpose2d": (_IMAGE, (4, 4, 1, 1), _VECTOR),
    "max_pool1d": ((2, 4, 4), 2),
    "max_pool2d": (_IMAGE, 2),
    "adaptive_avg_pool2d": (_IMAGE, 2),
    "interpolate": (_IMAGE, 8),
    "batch_norm": (_IMAGE, None, None, _VECTOR, _VECTOR, True),
    "layer_norm": (_MATRIX, [4], _VECTOR, _VECTOR),
    "rms_norm": (_MATRIX, [4], _VECTOR),
    "group_norm": (_IMAGE, 2, _VECTOR, _VECTOR),
    "cross_entropy": (_MATRIX, _LABELS),
    "nll_loss": (_MATRIX, _LABELS),
    "softmax": (_MATRIX, 1),
    "log_softmax": (_MATRIX, 1),
    "scaled_dot_product_attention": (_IMAGE, _IMAGE, _IMAGE),
    "einsum": ("ij,jk->ik", _MATRIX, _MATRIX),
    "narrow": (_MATRIX, 0, 0, 2),
    "unflatten": (_MATRIX, 1, [2, 2]),
    "reshape": (_MATRIX, [2, 8]),
    "pad": (_MATRIX, [1, 1]),
    "to": (_MATRIX, torch.float64),
    "double": (_MATRIX,),
    "half": (_MATRIX,),
    "normalize": (_MATRIX,),
}
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")
_WRONG_ARGUMENTS = (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError)


class Measured(NamedTuple):
    nodes: list[str]
    saved: list[str]
    tensors: int
    """How many the op was given."""


def measure(function: Callable[..., Any], call: tuple[Any, ...]) -> Measured | None:
    """Runs it with all its tensors requiring grad, then with each alone. None if it refuses."""
    whole = _run(function, call, None)
    if whole is None or whole.tensors == 1:
        return whole
    alone = [_run(function, call, only) for only in range(whole.tensors)]
    return whole._replace(saved=[_with_condition(saved, alone) for saved in whole.saved])


def _with_condition(saved: str, alone: list[Measured | None]) -> str:
    needing = []
    for ordinal, measured in zip(_ORDINALS, alone, strict=False):
        if measured and saved in measured.saved:
            needing.append(f"the {ordinal}")
    if not 0 < len(needing) < len(alone):
        return saved
    return f"{saved} (if {' or '.join(needing)} requires grad)"


def describe_arguments(call: tuple[Any, ...]) -> str:
    return ", ".join(
        f"tensor{list(given)}" if isinstance(given, tuple) else str(given) for given in call
    )


def _run(function: Callable[..., Any], call: tuple[Any, ...], only: int | None) -> Measured | None:
    """`only` is the position among the tensors of the one that requires grad. None is for all."""
    tensors: list[torch.Tensor] = []

    def build(given: Any) -> Any:
        if isinstance(given, list):
            return [build(item) for item in given]
        if given == _LABELS:
            return torch.arange(4)
        if not isinstance(given, tuple):
            return given
        position = len(tensors)
        values = torch.rand(given, generator=torch.Generator().manual_seed(position)) + 0.1
        tensors.append(values.requires_grad_(only in (None, position)))
        return values

    try:
        with ignoring_warnings(), torch.random.fork_rng(devices=[]):
            result = function(*map(build, call))
    except _WRONG_ARGUMENTS:
        return None
    results = result if isinstance(result, tuple | list) else [result]
    outputs = [item for item in results if getattr(item, "requires_grad", False)]
    return _read_graph(tensors, outputs) if outputs else None


def _read_graph(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> Measured:
    roles = {tensor_info.storage_of(output)[0]: "the result" for output in outputs}
    for ordinal, tensor in zip(_ORDINALS, inputs, strict=False):
        role = "the input" if len(inputs) == 1 else f"the {ordinal} tensor"
        roles[tensor_info.storage_of(tensor)[0]] = role
    taken = snapshot.take(outputs)
    ops = [node for node in reversed(taken.graph.nodes) if not node.leaf]
    saved = []
    for node in ops:
        for save in node.saves:
            saved.append(roles.get(save.storage or 0, f"{node.op}'s {save.name}"))
    for node in ops:
        if saves.is_opaque(taken.live[node.index]):
            saved.append(f"what {node.op} hides")
    return Measured([node.name for node in ops], list(dict.fromkeys(saved)), len(inputs))

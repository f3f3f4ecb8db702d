"""What each op saves for backward, by the names that users know."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from gradsan._torch import formulas, nodes, saves
from gradsan.compat import ignoring_warnings
from gradsan.model.words import listing
from gradsan.observe.graph import snapshot

_M, _V, _IMAGE, _LABELS = (4, 4), (4,), (2, 4, 4, 4), "labels"
# A composite op has to be run to be known. Tuples stand for tensors of that shape; the first call that works is used.
_GENERAL_CALLS: list[tuple[Any, ...]] = [
    (_M,),
    (_M, _M),
    (_M, 1),
    (_M, 0, 1),
    (_M, [4, 4]),
    (_M, _M, _M),
    ([_M, _M],),
]
_SPECIAL_CALLS: dict[str, tuple[Any, ...]] = {
    "linear": (_M, _M, _V),
    "bilinear": (_M, _M, (4, 4, 4), _V),
    "conv1d": ((2, 4, 4), (4, 4, 1), _V),
    "conv2d": (_IMAGE, (4, 4, 1, 1), _V),
    "conv3d": ((2, 4, 4, 4, 4), (4, 4, 1, 1, 1), _V),
    "conv_transpose1d": ((2, 4, 4), (4, 4, 1), _V),
    "conv_transpose2d": (_IMAGE, (4, 4, 1, 1), _V),
    "max_pool1d": ((2, 4, 4), 2),
    "max_pool2d": (_IMAGE, 2),
    "adaptive_avg_pool2d": (_IMAGE, 2),
    "interpolate": (_IMAGE, 8),
    "batch_norm": (_IMAGE, None, None, _V, _V, True),
    "layer_norm": (_M, [4], _V, _V),
    "rms_norm": (_M, [4], _V),
    "group_norm": (_IMAGE, 2, _V, _V),
    "cross_entropy": (_M, _LABELS),
    "nll_loss": (_M, _LABELS),
    "softmax": (_M, 1),
    "log_softmax": (_M, 1),
    "scaled_dot_product_attention": (_IMAGE, _IMAGE, _IMAGE),
    "einsum": ("ij,jk->ik", _M, _M),
    "narrow": (_M, 0, 0, 2),
    "unflatten": (_M, 1, [2, 2]),
    "reshape": (_M, [2, 8]),
    "pad": (_M, [1, 1]),
    "to": (_M, torch.float64),
    "double": (_M,),
    "half": (_M,),
    "normalize": (_M,),
}
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth")
_NUMBERS_ARE_TENSORS = ("add", "sub", "mul", "div", "rsub")


@dataclass
class Op:
    name: str
    forms: list[tuple[str, str]] = field(default_factory=list)
    """For each way to call it: the nodes that it makes, and what they save; empty for nothing."""
    note: str = ""

    @property
    def saves_nothing(self) -> bool:
        return not any(saved for _, saved in self.forms)

    @property
    def summary(self) -> str:
        return (
            "nothing"
            if self.saves_nothing
            else " | ".join(dict.fromkeys(saved or "nothing" for _, saved in self.forms))
        )

    def __str__(self) -> str:
        lines = [
            f"{self.name} saves nothing, so any number of backward passes can go through it."
            if self.saves_nothing
            else self.name
        ]
        lines += [f"  {made}: saves {saved or 'nothing'}" for made, saved in self.forms]
        return "\n".join(lines + [f"  {self.note}"] * bool(self.note))


@cache
def _primitives() -> dict[str, Op]:
    found: dict[str, Op] = {}
    for primitive in formulas.primitives():
        if primitive.name in _NUMBERS_ARE_TENSORS and primitive.overload.startswith("Scalar"):
            continue  # Python never gets to these
        op = found.setdefault(primitive.name, Op(primitive.name))
        saved = [
            slot + (f" (if {users[0]} requires grad)" if users else "")
            for slot, users in primitive.saves.items()
        ]
        op.forms.append(
            (
                primitive.node + (f" ({primitive.overload})" if primitive.overload else ""),
                ", ".join(saved),
            )
        )
        if primitive.name in _NUMBERS_ARE_TENSORS and saved:
            op.note = "A Python number is wrapped in a tensor and saved too, so that node also runs only once."
    return found


def _function(name: str) -> Callable[..., Any] | None:
    found = (getattr(owner, name, None) for owner in (torch.nn.functional, torch, torch.Tensor))
    return next(
        (function for function in found if callable(function) and not isinstance(function, type)),
        None,
    )


def names() -> list[str]:
    """Those that can be looked up. A composite among them may turn out to have no gradient."""
    public = {name for name in formulas.composites() | set(_SPECIAL_CALLS) if _function(name)}
    internal = ("_", "fbgemm", "quantized", "cudnn", "miopen", "mkldnn")
    every = public | set(_primitives())
    return sorted(
        name
        for name in every
        if not name.startswith(internal) and not name.endswith("_") and "backward" not in name
    )


def lookup(name: str) -> Op | None:
    if name in _primitives() and name not in _SPECIAL_CALLS:
        return _primitives()[name]
    if name not in names() or (function := _function(name)) is None:
        return None
    attempts = (
        _measure(name, function, call)
        for call in ([_SPECIAL_CALLS[name]] if name in _SPECIAL_CALLS else _GENERAL_CALLS)
    )
    return next(filter(None, attempts), None)


def _measure(name: str, function: Callable[..., Any], call: tuple[Any, ...]) -> Op | None:
    """Runs the op with all its tensors requiring grad, then with each alone."""
    if (everything := _run(function, call, None)) is None:
        return None
    made, saved, tensors = everything
    alone = [_run(function, call, i) for i in range(tensors)] if tensors > 1 else []
    described = []
    for item in saved:
        needers = [
            f"the {_ORDINALS[i]}" for i, result in enumerate(alone) if result and item in result[1]
        ]
        described.append(
            item
            + (f" (if {' or '.join(needers)} requires grad)" if 0 < len(needers) < tensors else "")
        )
    shapes = ", ".join(
        f"tensor{list(given)}" if isinstance(given, tuple) else str(given) for given in call
    )
    note = (
        f"Measured on CPU as {name}({shapes}); other arguments or devices may take another route."
    )
    return Op(name, [(listing(made, 8) or "no node", ", ".join(described))], note)


def _run(
    function: Callable[..., Any], call: tuple[Any, ...], only: int | None
) -> tuple[list[str], list[str], int] | None:
    tensors: list[torch.Tensor] = []

    def build(given: Any) -> Any:
        if isinstance(given, tuple):
            values = torch.rand(given, generator=torch.Generator().manual_seed(len(tensors))) + 0.1
            tensors.append(values.requires_grad_(only in (None, len(tensors))))
            return tensors[-1]
        return (
            [build(item) for item in given]
            if isinstance(given, list)
            else torch.arange(4)
            if given == _LABELS
            else given
        )

    try:
        with ignoring_warnings(), torch.random.fork_rng(devices=[]):
            result = function(*map(build, call))
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError, AssertionError):
        return None
    outputs = [
        item
        for item in (result if isinstance(result, tuple | list) else [result])
        if getattr(item, "requires_grad", False)
    ]
    if not outputs:
        return None
    roles = {nodes.storage_of(output)[0]: "the result" for output in outputs}
    roles |= {
        nodes.storage_of(t)[0]: f"the {_ORDINALS[i]} tensor" if tensors[1:] else "the input"
        for i, t in enumerate(tensors)
    }
    taken = snapshot.take(outputs)
    ops = [node for node in reversed(taken.graph.nodes) if not node.leaf]
    saved = [
        roles.get(save.storage or 0, f"{node.op}'s {save.name}")
        for node in ops
        for save in node.saves
    ]
    saved += [f"what {node.op} hides" for node in ops if saves.is_opaque(taken.live[node.index])]
    return [node.name for node in ops], list(dict.fromkeys(saved)), len(tensors)

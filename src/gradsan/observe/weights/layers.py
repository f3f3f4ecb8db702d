"""Putting what was measured of each parameter into a table by layer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from gradsan._torch import nodes
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Cut
from gradsan.model.gradients import FROZEN, NOT_FINITE, UNUSED, Layer
from gradsan.observe.heap.models import Models
from gradsan.observe.weights.gradients import Excerpt, Reading, norm_of
from gradsan.observe.weights.routes import Route, Routes

_ENOUGH_SAMPLED = 10


@dataclass
class Evidence:
    """What was measured in one step. Each key is the id of a parameter."""

    readings: dict[int, Reading] = field(default_factory=dict)
    uses: dict[int, int] = field(default_factory=dict)
    """The sequence number of the first node that took it."""
    before: dict[int, Excerpt] = field(default_factory=dict)
    after: dict[int, Excerpt] = field(default_factory=dict)
    """Only of those whose update is known."""
    obstacles: dict[int, str] = field(default_factory=dict)
    """What has kept a parameter from moving, if it turns out not to have moved."""
    cuts: list[Cut] | None = None
    """The cuts that may have kept gradient from a layer, likeliest first. None if not traced."""
    trainable: set[int] = field(default_factory=set)
    """Those that required grad during a backward pass, though they may be frozen now."""
    held: set[int] = field(default_factory=set)
    """Those that an optimizer holds."""
    routes: Routes = field(default_factory=Routes)
    layer_routes: dict[str, Route] = field(default_factory=dict)
    """By name, for the layers of the last table."""

    def comes_by(self, layer: Layer, later: Layer) -> bool:
        """Whether the layer's gradient passes the later layer. It is assumed if no graph tells."""
        passed = self.layer_routes[layer.name].passed
        later_leaves = self.layer_routes[later.name].leaves
        if not passed or not later_leaves:
            return True
        return bool(passed & later_leaves)


class _Group(NamedTuple):
    """The parameters of one row."""

    name: str
    kind: str
    parameters: list[torch.Tensor]


def first_uses(graph: Iterable[LiveNode]) -> dict[int, int]:
    """For each leaf, the sequence number of the first node that takes it."""
    uses: dict[int, int] = {}
    for node in graph:
        for other, _ in node.next_functions:
            if type(other) is ACCUMULATE_GRAD:
                leaf = id(other.variable)
                sequence = nodes.sequence(node)
                uses[leaf] = min(sequence, uses.get(leaf, sequence))
    return uses


def suspects(in_loss: Iterable[Cut], traced: Iterable[Cut]) -> list[Cut]:
    """The cuts that may have kept gradient from a layer, likeliest first."""
    ordered = sorted(in_loss, key=lambda cut: cut.sequence)
    # A pass under no_grad that feeds no loss, such as a validation, cuts nothing off.
    ordered += [cut for cut in traced if cut.reason not in ("no-grad", "inference")]
    return [cut for cut in ordered if cut.reason not in ("frozen", "gradient")]


def obstacles_in(optimizer: Optimizer) -> dict[int, str]:
    """For each of its parameters, why a step with a gradient would leave it as it was."""
    obstacles = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            obstacles[id(parameter)] = _obstacle(optimizer, group.get("lr"), parameter)
    return obstacles


def _obstacle(optimizer: Optimizer, rate: float | None, parameter: torch.Tensor) -> str:
    if rate is not None and float(rate) == 0:
        return "the learning rate is 0"
    # LBFGS stops at a tolerance. An optimizer from elsewhere may skip a step, or keep what was
    # rounded away and add it later.
    is_built_in = type(optimizer).step.__module__.startswith("torch.optim.")
    if not is_built_in or isinstance(optimizer, torch.optim.LBFGS):
        return f"{type(optimizer).__name__}.step() changed nothing"
    dtype = str(parameter.dtype).removeprefix("torch.")
    return f"the update rounds away in {dtype}"


def table(models: Models, loose: Mapping[str, torch.Tensor], evidence: Evidence) -> list[Layer]:
    """In the order in which the layers ran. `loose` are the leaves that belong to no module."""
    rows = []
    position = -1  # a layer that no node shows stays behind the one registered before it
    listed: set[int] = set()
    for group in _groups(models, loose):
        keys = set(map(id, group.parameters))
        used = (keys - listed) & evidence.uses.keys()
        position = min((evidence.uses[key] for key in used), default=position)
        rows.append((position, _layer(group, evidence)))
        evidence.layer_routes[group.name] = evidence.routes.of(keys)
        listed |= keys
    rows.sort(key=lambda pair: pair[0])
    return [row for _, row in rows]


def _groups(models: Models, loose: Mapping[str, torch.Tensor]) -> list[_Group]:
    groups = []
    for path, module in models.modules.items():
        kind = type(module).__name__
        name = ".".join(path) or kind
        groups.append(_Group(name, kind, list(module.parameters(recurse=False))))
    for name, leaf in loose.items():
        groups.append(_Group(name, "tensor", [leaf]))
    return [group for group in groups if _size(group.parameters)]


def _size(parameters: list[torch.Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _layer(group: _Group, evidence: Evidence) -> Layer:
    row = Layer(group.name, group.kind, _size(group.parameters))
    keys = list(map(id, group.parameters))
    if evidence.held:
        row.in_optimizer = not evidence.held.isdisjoint(keys)
    with_gradient = [key for key in keys if key in evidence.readings]
    if with_gradient:
        _add_gradient(row, [evidence.readings[key] for key in with_gradient])
    else:
        row.reason = _why_no_gradient(group.parameters, evidence)

    weight_norms = [evidence.before[key].norm for key in keys if key in evidence.before]
    weight_norm = math.hypot(*weight_norms)
    if not math.isfinite(weight_norm):
        return row
    row.weight_size = weight_norm / math.sqrt(row.values)
    change = _change(keys, evidence)
    if change is not None and weight_norm:
        row.update = change / weight_norm
    if change == 0 and row.norm:
        row.stuck = evidence.obstacles.get(with_gradient[0], "")
    return row


def _add_gradient(row: Layer, readings: list[Reading]) -> None:
    norms, zeros, values = zip(*readings, strict=True)
    norm = math.hypot(*norms)
    if not math.isfinite(norm):
        row.reason = NOT_FINITE
        return
    row.norm = norm
    row.zeros = sum(zeros) / max(sum(values), 1)


def _why_no_gradient(parameters: list[torch.Tensor], evidence: Evidence) -> str:
    keys = set(map(id, parameters))
    requires_grad = any(parameter.requires_grad for parameter in parameters)
    if not requires_grad and keys.isdisjoint(evidence.trainable):
        return FROZEN
    cuts = [cut for cut in evidence.cuts or () if not keys.isdisjoint(cut.leaves)]
    if cuts and cuts[0].stack:
        return f"cut at {cuts[0].stack[0]}"
    if not keys.isdisjoint(evidence.uses):
        return "in the graph, but its .grad is None"
    return UNUSED if evidence.cuts is not None else "unused, or cut off"


def _change(keys: list[int], evidence: Evidence) -> float | None:
    """The norm of the update, or None if it is not known."""
    changes = []
    may_have_missed = False
    for key in keys:
        old = evidence.before.get(key)
        new = evidence.after.get(key)
        if old is None or new is None:
            continue
        if old.values.shape != new.values.shape or not old.values.numel():
            continue
        changes.append(norm_of(new.values - old.values) * math.sqrt(old.stride))
        if _is_too_sparse_to_sample(evidence.readings.get(key), old.stride):
            may_have_missed = True
    change = math.hypot(*changes)
    if not changes or not math.isfinite(change):
        return None
    if may_have_missed and change == 0:
        return None
    return change


def _is_too_sparse_to_sample(gradient: Reading | None, stride: int) -> bool:
    """A batch uses few rows of a large embedding, and the sampled values may be in none of them."""
    if gradient is None or stride == 1:
        return False
    nonzero = gradient.values - gradient.zeros
    return 0 < nonzero < _ENOUGH_SAMPLED * stride

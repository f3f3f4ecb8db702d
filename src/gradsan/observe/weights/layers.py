"""Putting what was measured of each parameter into a table by layer."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from gradsan._torch import nodes
from gradsan._torch.nodes import ACCUMULATE_GRAD, LiveNode
from gradsan.model.events import Cut
from gradsan.model.gradients import FROZEN, NOT_FINITE, UNUSED, Layer
from gradsan.observe.heap.models import Models
from gradsan.observe.weights.gradients import Excerpt, Reading, norm_of
from gradsan.observe.weights.routes import Routes

_ENOUGH_SAMPLED = 10


@dataclass
class Evidence:
    """All by the id of a parameter."""

    readings: dict[int, Reading] = field(default_factory=dict)
    uses: dict[int, int] = field(default_factory=dict)
    before: dict[int, Excerpt] = field(default_factory=dict)
    after: dict[int, Excerpt] = field(default_factory=dict)
    """Only of those whose update is known."""
    obstacles: dict[int, str] = field(default_factory=dict)
    """What has kept a parameter from moving, if it turns out not to have moved."""
    cuts: list[Cut] | None = None
    """Those that may have kept gradient from a layer, likeliest first; None if the step was not traced."""
    trainable: set[int] = field(default_factory=set)
    """Those that required grad during a backward pass, though they may be frozen now."""
    held: set[int] = field(default_factory=set)
    """Those that an optimizer holds."""
    routes: Routes = field(default_factory=Routes)
    layer_routes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By name, for the layers of the last table."""

    def comes_by(self, layer: Layer, later: Layer) -> bool:
        """Whether the layer's gradient comes by the later one. It is taken to, if no graph has shown them."""
        passed, bits = self.layer_routes[layer.name][1], self.layer_routes[later.name][0]
        return not (passed and bits) or bool(passed & bits)


def first_uses(graph: Iterable[LiveNode]) -> dict[int, int]:
    """For each leaf, the sequence number of the first node that takes it."""
    uses = [(nodes.sequence(node), other) for node in graph for other, _ in node.next_functions]
    found: dict[int, int] = {}
    for sequence, other in uses:
        if type(other) is ACCUMULATE_GRAD:
            found[id(other.variable)] = min(sequence, found.get(id(other.variable), sequence))
    return found


def suspects(in_loss: Iterable[Cut], traced: Iterable[Cut]) -> list[Cut]:
    """A pass under no_grad that feeds no loss, as validation is, cuts nothing off."""
    others = [cut for cut in traced if cut.reason not in ("no-grad", "inference")]
    ordered = [*sorted(in_loss, key=lambda cut: cut.sequence), *others]
    return [cut for cut in ordered if cut.reason not in ("frozen", "gradient")]


def obstacles_in(optimizer: Optimizer) -> dict[int, str]:
    """For each of its parameters, why a step with a gradient would leave it as it was."""
    # Another optimizer may skip a step, or keep what was rounded away and add it later.
    is_built_in = type(optimizer).step.__module__.startswith("torch.optim.")
    found = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if group.get("lr") is not None and float(group["lr"]) == 0:
                found[id(parameter)] = "the learning rate is 0"
            elif is_built_in and not isinstance(
                optimizer, torch.optim.LBFGS
            ):  # that one stops at a tolerance
                found[id(parameter)] = (
                    f"the update rounds away in {str(parameter.dtype).removeprefix('torch.')}"
                )
            else:
                found[id(parameter)] = f"{type(optimizer).__name__}.step() changed nothing"
    return found


def table(models: Models, loose: Mapping[str, torch.Tensor], evidence: Evidence) -> list[Layer]:
    """`loose` are leaves that belong to no module."""
    groups: list[tuple[str, str, list[torch.Tensor]]] = [
        (
            ".".join(path) or type(module).__name__,
            type(module).__name__,
            list(module.parameters(recurse=False)),
        )
        for path, module in models.modules.items()
    ]
    groups += [(name, "tensor", [leaf]) for name, leaf in loose.items()]
    groups = [group for group in groups if any(one.numel() for one in group[2])]
    placed, place, seen = [], -1, set[int]()
    for (
        name,
        kind,
        parameters,
    ) in groups:  # one that no node shows stays behind the one registered before it
        keys = set(map(id, parameters))
        uses = [evidence.uses[key] for key in keys - seen if key in evidence.uses]
        place = min(uses) if uses else place
        placed.append((place, _layer(name, kind, parameters, evidence)))
        evidence.layer_routes[name] = evidence.routes.of(keys)
        seen |= keys
    return [row for _, row in sorted(placed, key=lambda pair: pair[0])]


def _layer(name: str, kind: str, parameters: list[torch.Tensor], evidence: Evidence) -> Layer:
    row = Layer(name, kind, sum(one.numel() for one in parameters))
    keys = list(map(id, parameters))
    if evidence.held:
        row.in_optimizer = not evidence.held.isdisjoint(keys)
    readings = [evidence.readings[key] for key in keys if key in evidence.readings]
    norm = math.hypot(*(one.norm for one in readings))
    if not readings:
        row.reason = _why_no_gradient(parameters, evidence)
    elif math.isfinite(norm):
        row.norm = norm
        row.zeros = sum(one.zeros for one in readings) / max(sum(one.values for one in readings), 1)
    else:
        row.reason = NOT_FINITE
    size = math.hypot(*(evidence.before[key].norm for key in keys if key in evidence.before))
    if not math.isfinite(size):
        return row
    row.weight_size = size / math.sqrt(row.values)
    change = _change(keys, evidence)
    if change is not None and size:
        row.update = change / size
    if change == 0 and row.norm:
        obstacles = [evidence.obstacles.get(key, "") for key in keys if key in evidence.readings]
        row.stuck = obstacles[0]
    return row


def _why_no_gradient(parameters: list[torch.Tensor], evidence: Evidence) -> str:
    keys = set(map(id, parameters))
    if not any(one.requires_grad for one in parameters) and keys.isdisjoint(evidence.trainable):
        return FROZEN
    cut = next((cut for cut in evidence.cuts or () if not keys.isdisjoint(cut.leaves)), None)
    if cut and cut.stack:
        return f"cut at {cut.stack[0]}"
    if not keys.isdisjoint(evidence.uses):
        return "in the graph, but its .grad is None"
    return UNUSED if evidence.cuts is not None else "unused, or cut off"


def _change(keys: list[int], evidence: Evidence) -> float | None:
    """The norm of the update, or None if it is not known."""
    changes = []
    may_have_missed = False
    for key in keys:
        old, new = evidence.before.get(key), evidence.after.get(key)
        if (
            old is None
            or new is None
            or old.values.shape != new.values.shape
            or not old.values.numel()
        ):
            continue
        changes.append(norm_of(new.values - old.values) * math.sqrt(old.stride))
        if old.stride > 1 and (
            reading := evidence.readings.get(key)
        ):  # a batch uses few rows of a large embedding
            may_have_missed |= 0 < reading.values - reading.zeros < _ENOUGH_SAMPLED * old.stride
    change = math.hypot(*changes)
    if not changes or not math.isfinite(change) or (may_have_missed and not change):
        return None
    return change

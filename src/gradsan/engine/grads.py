"""gradsan.grads()."""

import copy
import importlib
import math
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradsan._torch import hiding, nodes, randomness, scaling, tensor_info
from gradsan._torch.optimizers import parameters_of
from gradsan.engine import arguments, graph_nodes
from gradsan.model.events import Call, Cut
from gradsan.model.gradient_flow import conclude
from gradsan.model.gradients import Gradients, Layer
from gradsan.observe.heap import models
from gradsan.observe.heap.holders import Heap
from gradsan.observe.heap.models import Models
from gradsan.observe.weights import gradients, layers
from gradsan.observe.weights.layers import Evidence
from gradsan.session import current
from gradsan.session.session import Session

importlib.import_module("gradsan.report.tables")  # it registers how the tables print

_UNKNOWN_SCALE = (
    "There are no norms, since a GradScaler is in use and it is not known whether it has unscaled"
    " these gradients. Call grads() between its unscale_() and its update()."
)


def grads(model: torch.nn.Module, optimizer: Optimizer | None = None) -> Gradients:
    """The model's gradients, layer by layer. Call it between backward() and the optimizer's step.

    With `optimizer` it also gives the update that the step will make, by stepping a copy.
    With a GradScaler, call it after unscale_() or inside gradsan.watch().
    """
    known = models.given(arguments.model(model))
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    session = current.session()
    if tensor_info.is_capturing():
        return Gradients(
            [], conclusions=["Gradients cannot be read while a CUDA graph is being captured."]
        )
    if session and not session.recorder.sampler.threads.is_single:
        return Gradients(
            [], conclusions=["Gradients cannot be read safely while several threads train."]
        )
    with session.recorder.paused() if session else nullcontext(), hiding.unobserved():
        return _measure(list(model.parameters()), known, optimizer, session)


def _measure(
    parameters: list[torch.Tensor],
    known: Models,
    optimizer: Optimizer | None,
    session: Session | None,
) -> Gradients:
    heap = graph_nodes.callers_heap()
    optimizers = [link.value for link in heap.instances(Optimizer)]
    call = None
    gradient_of: Callable[[torch.Tensor], torch.Tensor | None] = _gradient_of
    if session:
        call = _last_filling_call(session)
        optimizers += session.recorder.optimizers.living().values()
        gradient_of = session.recorder.gradients.of
    if optimizer:
        optimizers.append(optimizer)

    evidence = Evidence(gradients.read(parameters, gradient_of), held=_held_by(optimizers))
    _add_order_of_layers(evidence, heap)
    if session and call and call.traced:
        evidence.cuts = layers.suspects(call.cuts, session.history.traced(Cut, call.index))

    if session and call:
        scales = _watched_scales(session, call, optimizers, evidence)
    else:
        scales = _unwatched_scales(heap, optimizers, evidence)
    if scales is None:
        return Gradients(
            _without_norms(layers.table(known, {}, evidence)), conclusions=[_UNKNOWN_SCALE]
        )
    for key, scale in scales.items():
        reading = evidence.readings[key]
        evidence.readings[key] = reading._replace(norm=reading.norm / scale)

    evidence.before = {id(parameter): gradients.excerpt(parameter) for parameter in parameters}
    if optimizer:
        _rehearse(optimizer, scales, evidence)
    result = Gradients(layers.table(known, {}, evidence))
    if not evidence.readings:
        result.conclusions = [
            "No parameter has a gradient. Call grads() after backward() and before zero_grad()."
        ]
        return result
    conclude(result, evidence.comes_by)
    if scales:
        result.notes.append("The norms are divided by the GradScaler's scale.")
    return result


def _last_filling_call(session: Session) -> Call | None:
    for call in reversed(session.history.calls):
        if call.accumulates and not call.nested:
            return call
    return None


def _add_order_of_layers(evidence: Evidence, heap: Heap) -> None:
    """From the graphs that the caller still holds, such as that of the loss."""
    roots = [nodes.graph_of(link.value) for link in heap.tensors]
    graph = nodes.walk(filter(None, roots)) or {}
    evidence.routes.add(graph)
    for leaf, sequence in layers.first_uses(graph).items():
        if leaf in evidence.readings:
            evidence.uses[leaf] = sequence


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    return parameter.grad if parameter.is_leaf else None


def _held_by(optimizers: list[Optimizer]) -> set[int]:
    held: set[int] = set()
    for optimizer in optimizers:
        held.update(map(id, parameters_of(optimizer)))
    return held


def _unscaled_by(scaler: GradScaler, optimizers: list[Optimizer]) -> list[Optimizer]:
    return [optimizer for optimizer in optimizers if scaling.has_unscaled(scaler, optimizer)]


def _watched_scales(
    session: Session, call: Call, optimizers: list[Optimizer], evidence: Evidence
) -> dict[int, float] | None:
    """The scale of each gradient that is still scaled. None if that is not known."""
    ledger = session.recorder.gradients
    scaler = ledger.scaler
    if scaler is None or not ledger.was_scaled(call):
        return {}
    unscaled = _unscaled_by(scaler, optimizers)
    updated = {update.optimizer for update in session.history.updates_since(call.index)}
    numbers = session.recorder.optimizers.numbers
    stepped = [optimizer for optimizer in optimizers if numbers.get(id(optimizer)) in updated]
    scaled = evidence.readings.keys() - _held_by(unscaled + stepped)
    # update() forgets who has unscaled and may change the scale. So does a step that overflowed.
    scaler_has_updated = bool(updated) and not unscaled
    has_overflowed = not all(math.isfinite(reading.norm) for reading in evidence.readings.values())
    if scaled and (scaler_has_updated or has_overflowed):
        return None
    return dict.fromkeys(scaled, scaler.get_scale())


def _unwatched_scales(
    heap: Heap, optimizers: list[Optimizer], evidence: Evidence
) -> dict[int, float] | None:
    """A scaler and its gradients look the same before unscale_() as after update()."""
    scalers = [link.value for link in heap.instances(GradScaler) if scaling.is_in_use(link.value)]
    if not scalers:
        return {}
    unscaled = []
    for scaler in scalers:
        unscaled += _unscaled_by(scaler, optimizers)
    return {} if evidence.readings.keys() <= _held_by(unscaled) else None


def _without_norms(rows: list[Layer]) -> list[Layer]:
    for row in rows:
        row.norm = None
    return rows


def _rehearse(optimizer: Optimizer, scales: dict[int, float], evidence: Evidence) -> None:
    """Takes the step on a copy of the optimizer and its weights."""
    twin = copy.deepcopy(optimizer)
    pairs = list(zip(parameters_of(optimizer), parameters_of(twin), strict=True))
    for original, copied in pairs:
        copied.grad = None
        if original.grad is not None:
            copied.grad = original.grad / scales.get(id(original), 1.0)
    with randomness.preserved(parameters_of(twin)):
        twin.step()
    evidence.after = dict(evidence.before)
    for original, copied in pairs:
        evidence.after[id(original)] = gradients.excerpt(copied)
    evidence.obstacles = dict.fromkeys(evidence.before, "not in this optimizer")
    evidence.obstacles |= layers.obstacles_in(optimizer)

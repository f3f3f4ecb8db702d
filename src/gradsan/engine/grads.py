"""gradsan.grads()."""

import copy
import importlib
import math
from contextlib import nullcontext

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradsan._torch import nodes, randomness, scaling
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
    "There are no norms, since a GradScaler is in use and it is not known whether it has unscaled these gradients."
    " Call grads() between its unscale_() and its update()."
)


def grads(model: torch.nn.Module, optimizer: Optimizer | None = None) -> Gradients:
    """The model's gradients, layer by layer. Call it after backward(), and before the optimizer's step.

    With `optimizer` it also gives the update that the step will make, by taking that step on a copy.
    With a GradScaler, call it after unscale_() or inside gradsan.watch().
    """
    known = models.given(arguments.model(model))
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}"
        )
    session = current.session()
    if nodes.is_capturing():
        return Gradients(
            [], conclusions=["Gradients cannot be read while a CUDA graph is being captured."]
        )
    if session and not session.recorder.sampler.threads.is_single:
        return Gradients(
            [], conclusions=["Gradients cannot be read safely while several threads train."]
        )
    with session.recorder.paused() if session else nullcontext(), nodes.unobserved():
        return _measure(list(model.parameters()), known, optimizer, session)


def _measure(
    parameters: list[torch.Tensor],
    known: Models,
    optimizer: Optimizer | None,
    session: Session | None,
) -> Gradients:
    heap, evidence = graph_nodes.callers_heap(), Evidence()
    calls = reversed(session.history.calls if session else [])
    call = next((call for call in calls if call.accumulates and not call.nested), None)
    optimizers = [link.value for link in heap.instances(Optimizer)]
    optimizers += session.recorder.optimizers.living().values() if session else []
    optimizers += [optimizer] if optimizer else []
    evidence.held = _held_by(optimizers)

    evidence.readings = gradients.read(
        parameters, session.recorder.gradients.of if session else _gradient_of
    )
    roots = [nodes.settled_grad_fn(link.value) for link in heap.tensors if link.value.requires_grad]
    graph = nodes.walk(filter(None, roots)) or {}
    uses = layers.first_uses(graph)
    evidence.routes.add(graph)
    evidence.uses = {key: sequence for key, sequence in uses.items() if key in evidence.readings}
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


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    return parameter.grad if parameter.is_leaf else None


def _held_by(optimizers: list[Optimizer]) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}


def _watched_scales(
    session: Session, call: Call, optimizers: list[Optimizer], evidence: Evidence
) -> dict[int, float] | None:
    """The scale of each gradient that is still scaled; None if that is not known."""
    ledger, scaler = session.recorder.gradients, session.recorder.gradients.scaler
    if scaler is None or not ledger.was_scaled(call):
        return {}
    stepped = {update.optimizer for update in session.history.updates_since(call.index)}
    numbers = session.recorder.optimizers.numbers
    done = [
        one
        for one in optimizers
        if scaling.has_unscaled(scaler, one) or numbers.get(id(one)) in stepped
    ]
    scaled = evidence.readings.keys() - _held_by(done)
    # After an overflow the scaler skips the step unseen, and lowers its scale.
    has_overflowed = any(not math.isfinite(reading.norm) for reading in evidence.readings.values())
    if scaled and (
        has_overflowed
        or (stepped and not any(scaling.has_unscaled(scaler, one) for one in optimizers))
    ):
        return None
    return dict.fromkeys(scaled, scaler.get_scale())


def _unwatched_scales(
    heap: Heap, optimizers: list[Optimizer], evidence: Evidence
) -> dict[int, float] | None:
    """A scaler and its gradients look the same before unscale_() as after update()."""
    scalers = [link.value for link in heap.instances(GradScaler) if scaling.is_in_use(link.value)]
    if not scalers or not evidence.readings:
        return {}
    done = [
        one for one in optimizers if any(scaling.has_unscaled(scaler, one) for scaler in scalers)
    ]
    return {} if evidence.readings.keys() <= _held_by(done) else None


def _without_norms(rows: list[Layer]) -> list[Layer]:
    for row in rows:
        row.norm = None
    return rows


def _rehearse(optimizer: Optimizer, scales: dict[int, float], evidence: Evidence) -> None:
    twin = copy.deepcopy(optimizer)
    pairs = list(zip(parameters_of(optimizer), parameters_of(twin), strict=True))
    for original, other in pairs:
        other.grad = (
            None if original.grad is None else original.grad / scales.get(id(original), 1.0)
        )
    with randomness.preserved(parameters_of(twin)):
        twin.step()
    evidence.after = evidence.before | {
        id(original): gradients.excerpt(other) for original, other in pairs
    }
    evidence.obstacles = dict.fromkeys(
        evidence.before, "not in this optimizer"
    ) | layers.obstacles_in(optimizer)

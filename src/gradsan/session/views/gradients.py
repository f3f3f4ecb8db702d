"""Samples the gradients. A sample lasts from a backward call until the weights are updated."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from gradsan._torch import nodes
from gradsan._torch.optimizers import parameters_of
from gradsan.kinds.interface import Context, Verdict
from gradsan.model.codec import encode
from gradsan.model.events import Call, Cut, Update
from gradsan.model.gradient_flow import conclude
from gradsan.model.gradients import NOT_FINITE, Gradients, Sample
from gradsan.observe.heap import all_models, models, places
from gradsan.observe.heap.models import Models
from gradsan.observe.weights import gradients, layers
from gradsan.observe.weights.layers import Evidence
from gradsan.session.context import LiveContext
from gradsan.session.session import Session
from gradsan.session.views.base import View, next_sample


@dataclass
class OpenSample:
    models: Models
    step: int
    batches: int = 1
    evidence: Evidence = field(default_factory=Evidence)
    parameters: dict[int, torch.Tensor] = field(default_factory=dict)
    loose: dict[str, torch.Tensor] = field(default_factory=dict)
    stepped: set[int] = field(default_factory=set)
    """The parameters whose optimizer has stepped. What later calls add does not train them."""
    is_scaled: bool = False

    def add(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) not in self.parameters:
                self.parameters[id(parameter)] = parameter
                self.evidence.before[id(parameter)] = gradients.excerpt(parameter)

    def has_moved(self, parameter: torch.Tensor) -> bool:
        before = self.evidence.before[id(parameter)]
        return not torch.equal(before.values, gradients.excerpt(parameter).values)

    def trainable(self) -> set[int]:
        return {key for key, weight in self.parameters.items() if weight.requires_grad}


def _models(seen: LiveContext) -> Models:
    """This includes a model that no variable holds, as in `trainer.fit(Model())`."""
    found = models.found(seen.heap)
    missing = {id(leaf) for leaf in seen.backward.leaves if isinstance(leaf, torch.nn.Parameter)}
    for module in found.modules.values():
        missing.difference_update(map(id, module.parameters(recurse=False)))
    if not missing:
        return found
    return models.found(seen.heap, all_models.owning(missing))


class GradientView(View):
    kind = "gradients"
    needs = (Cut, Update)

    def __init__(self, most_steps: int | None) -> None:
        super().__init__(most_steps)
        self.result = Gradients([])
        self.due = 1
        """The next step to be sampled."""
        self.sample: OpenSample | None = None
        self._lasting: set[int] = set()
        """The leaves outside modules that have been in the graphs of two steps."""

    def join(self, session: Session) -> None:
        super().join(session)
        session.recorder.gradients.before_step.append(self._before_step)

    def _may_read(self) -> bool:
        """If gradients must not be read now, this says so and gives up the open sample."""
        if not self.session.recorder.sampler.threads.is_single:
            self.session.log.notice(
                "gradients are not read while several threads train, since that could crash"
            )
        elif nodes.is_capturing():
            self.session.log.notice(
                "gradients are not read while a CUDA graph is captured or replayed"
            )
        else:
            return True
        self.sample = None
        return False

    def begins(self, call: Call, seen: LiveContext) -> None:
        if not self._may_read():
            return
        if self.sample and self.step > self.sample.step:
            loose = set(map(id, self.sample.loose.values()))
            self._lasting = loose.intersection(call.depends or ())
            self._close(self.sample, is_over=True)
        if self.has_stopped:
            return
        if self.sample is None and self.step >= self.due:
            self.sample = OpenSample(_models(seen), self.step)
            for module in self.sample.models.modules.values():
                self.sample.add(module.parameters(recurse=False))
            self.due = next_sample(self.step)
        if self.sample:
            self.sample.batches = self.batches
        if self.sample or self.step + 2 >= self.due:
            seen.trace_next()

    def ends(self, call: Call, seen: LiveContext) -> None:
        sample = self.sample
        if sample is None or not self._may_read():
            return
        evidence = sample.evidence
        if call.accumulates:
            self._add_loose(sample, seen)
        evidence.uses = layers.first_uses(seen.backward.numbers) | evidence.uses
        evidence.routes.add(seen.backward.numbers)
        evidence.trainable |= sample.trainable()
        if call.traced:
            in_loss = list(call.cuts)
            for sources in call.rewrapped.values():
                in_loss += sources.cuts
            suspects = layers.suspects(in_loss, seen.history.traced(Cut, call.index))
            evidence.cuts = (evidence.cuts or []) + suspects
        if call.accumulates:
            self._read_gradients(sample, call)

    def _read_gradients(self, sample: OpenSample, call: Call) -> None:
        ledger = self.session.recorder.gradients
        scale = 1.0
        if call.is_scaled and ledger.scaler:
            scale = ledger.scaler.get_scale()
        if scale != 1:
            sample.is_scaled = True
        # All are read, not only those that this call filled: a reentrant checkpoint fills its
        # own in a pass inside this one.
        waiting = [sample.parameters[key] for key in sample.trainable() - sample.stepped]
        sample.evidence.readings |= gradients.read(waiting, ledger.of, scale)

    def _add_loose(self, sample: OpenSample, seen: LiveContext) -> None:
        """Adds the leaves that belong to no module."""
        # A loss that was made anew from a number is a leaf too, but no weight.
        known = {*sample.parameters, *map(id, seen.backward.request.outputs)}
        new = {id(leaf): leaf for leaf in seen.filled if id(leaf) not in known}
        if new:
            for key, place in places.places(seen.heap, set(new)).items():
                sample.loose[str(place.holder)] = new[key]
                sample.add([new[key]])

    def _before_step(self, optimizer: Optimizer) -> None:
        sample = self.sample
        if sample is None or not self._may_read():
            return
        try:
            with nodes.unobserved():
                for parameter in parameters_of(optimizer):
                    self._check_before_step(parameter, sample.evidence)
        except Exception:
            self.session.fault("reading gradients")

    def _check_before_step(self, parameter: torch.Tensor, evidence: Evidence) -> None:
        ledger = self.session.recorder.gradients
        if id(parameter) not in evidence.readings:  # the program may have filled .grad itself
            evidence.readings |= gradients.read([parameter], ledger.of)
        elif not ledger.is_nonzero([parameter], unreadable=True, wait=True).value:
            evidence.obstacles.setdefault(id(parameter), "the gradient was cleared before step()")

    def on_event(self, event: object, seen: Context) -> Iterable[Verdict]:
        sample = self.sample
        if not isinstance(event, Update) or sample is None or not self._may_read():
            return ()
        optimizer = self.session.recorder.optimizers.living()[event.optimizer]
        for key, obstacle in layers.obstacles_in(optimizer).items():
            sample.stepped.add(key)
            parameter = sample.parameters.get(key)
            if parameter is not None and sample.has_moved(parameter):
                sample.evidence.obstacles[key] = "the old values were put back after step()"
            else:
                sample.evidence.obstacles.setdefault(key, obstacle)
        return ()

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        if self.sample and self._may_read():
            self._close(self.sample, is_over=False)
        return ()

    def _close(self, sample: OpenSample, *, is_over: bool) -> None:
        """Unless the next step has begun, the program may have ended before this one's update."""
        self.sample = None
        is_unfinished = not is_over and bool(self.session.history.stepping) and not sample.stepped
        if self.result.rows and (is_unfinished or not sample.evidence.readings):
            return
        self._note_updates(sample, is_over=is_over)
        rows = layers.table(sample.models, self._weights_among_loose(sample), sample.evidence)
        has_overflowed = sample.is_scaled and any(row.reason == NOT_FINITE for row in rows)
        if has_overflowed and self.result.samples:  # a GradScaler skips such a step
            return
        result = Gradients(rows, sample.step, self.result.samples, batches=sample.batches)
        self.result = result
        if not has_overflowed:
            norms = {row.name: row.norm for row in rows if row.norm is not None}
            result.samples.append(Sample(sample.step, norms))
        conclude(result, sample.evidence.comes_by)
        if has_overflowed:
            result.conclusions = [
                "The gradients overflowed in every sampled step, so the GradScaler skipped each."
            ]
            result.notes.append("That is usual in the first few steps, until the scale has fallen.")
        if sample.is_scaled:
            result.notes.append("The norms are divided by the GradScaler's scale.")
        self.session.log.publish("gradients", gradients=encode(result))

    def _note_updates(self, sample: OpenSample, *, is_over: bool) -> None:
        evidence = sample.evidence
        history = self.session.history
        owners = self.session.recorder.optimizers.owners()
        evidence.held = owners.keys() | sample.stepped
        for key, parameter in sample.parameters.items():
            if key in owners and key not in sample.stepped and not sample.has_moved(parameter):
                has_never_stepped = is_over and history.stepping.isdisjoint(owners[key])
                if not has_never_stepped or sample.is_scaled:
                    continue  # its optimizer has its turn in another step
                evidence.obstacles[key] = "the optimizer has not taken a step yet"
            elif key not in evidence.held and history.optimizers:
                evidence.obstacles[key] = "in no optimizer"
            evidence.after[key] = gradients.excerpt(parameter)

    def _weights_among_loose(self, sample: OpenSample) -> dict[str, torch.Tensor]:
        """An input may require grad too, but it is a new tensor in each step."""
        if not sample.models.modules and not self.session.history.optimizers:
            return sample.loose
        known = self._lasting | sample.evidence.held
        weights = {}
        for name, leaf in sample.loose.items():
            if isinstance(leaf, torch.nn.Parameter) or id(leaf) in known or sample.has_moved(leaf):
                weights[name] = leaf
        return weights

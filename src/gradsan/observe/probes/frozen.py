"""Reports whether a step moves the weights that are frozen and still have a .grad."""

from contextlib import ExitStack

import torch
from torch.optim import Optimizer

from gradsan._torch import hiding
from gradsan._torch.optimizers import parameters_of
from gradsan.model.probed import FrozenStep
from gradsan.observe.probes.base import Probe
from gradsan.observe.weights.fingerprints import Fingerprint

_MOST_WEIGHTS = 64
"""The kind keeps only so many questions open, and a GPU answers some steps late."""


class FrozenProbe(Probe):
    events = (FrozenStep,)
    subject = "frozen weights"
    _before: tuple[int, dict[int, Fingerprint]] | None = None

    def install(self, undo: ExitStack) -> None:
        self.recorder.gradients.before_step.append(self.guarded(self._step_begins))
        self.recorder.gradients.after_step.append(self.guarded(self._step_ends))

    def _frozen_with_gradient(self, optimizer: Optimizer) -> list[torch.Tensor]:
        weights = []
        for weight in parameters_of(optimizer):
            if not weight.requires_grad and self.recorder.gradients.of(weight) is not None:
                weights.append(weight)
        return weights[:_MOST_WEIGHTS]

    def _step_begins(self, optimizer: Optimizer) -> None:
        self._before = None
        frozen = self._frozen_with_gradient(optimizer)
        if not frozen:
            return
        with hiding.unobserved():
            fingerprints = {id(weight): Fingerprint(weight) for weight in frozen}
        self._before = self.recorder.optimizers.number(optimizer), fingerprints

    def _step_ends(self) -> None:
        if self._before is None:
            return
        number, fingerprints = self._before
        self._before = None
        step = FrozenStep(number, {})
        with hiding.unobserved():
            for weight in self.recorder.optimizers.held().get(number, ()):
                if id(weight) in fingerprints:
                    step.moved[id(weight)] = fingerprints[id(weight)].changed(weight)
        self.emit(step)

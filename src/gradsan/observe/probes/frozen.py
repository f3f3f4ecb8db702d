"""Reports whether a step moves the weights that are frozen and still have a .grad."""

from contextlib import ExitStack

import torch
from torch.optim import Optimizer

from gradsan._torch import nodes
from gradsan._torch.optimizers import parameters_of
from gradsan.model.probed import FrozenStep
from gradsan.observe.probes.base import Probe
from gradsan.observe.weights.fingerprints import Fingerprint

_MOST_WEIGHTS = 64


class FrozenProbe(Probe):
    events = (FrozenStep,)
    subject = "frozen weights"
    _before: tuple[int, dict[int, Fingerprint]] | None = None

    def install(self, undo: ExitStack) -> None:
        self.recorder.gradients.before_step.append(self.guarded(self._step_begins))
        self.recorder.gradients.after_step.append(self.guarded(self._step_ends))

    def _frozen(self, optimizer: Optimizer) -> list[torch.Tensor]:
        frozen = [one for one in parameters_of(optimizer) if not one.requires_grad]
        return [one for one in frozen if self.recorder.gradients.of(one) is not None][
            :_MOST_WEIGHTS
        ]

    def _step_begins(self, optimizer: Optimizer) -> None:
        self._before = None
        if frozen := self._frozen(optimizer):
            with nodes.unobserved():
                self._before = (
                    self.recorder.optimizers.number(optimizer),
                    {id(one): Fingerprint(one) for one in frozen},
                )

    def _step_ends(self) -> None:
        if self._before is None:
            return
        (number, fingerprints), self._before = self._before, None
        step = FrozenStep(number, {})
        with nodes.unobserved():
            for weight in self.recorder.optimizers.held().get(number, ()):
                if id(weight) in fingerprints:
                    step.moved[id(weight)] = fingerprints[id(weight)].changed(weight)
        self.emit(step)

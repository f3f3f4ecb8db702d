"""Reports how many values of each half-precision weight have had a gradient, and never changed."""

from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from gradsan._torch import hiding, tensor_info
from gradsan.model.probed import HalfStep
from gradsan.observe.device import Answer
from gradsan.observe.probes.base import Probe

_HALVES = (torch.bfloat16, torch.float16)
_SAMPLED_VALUES = 256
_LONGEST_GAP = 400


def _sample(tensor: torch.Tensor | None) -> torch.Tensor | None:
    values = tensor_info.local_values(tensor)
    if values is None or not values.is_contiguous():
        return None
    stride = values.numel() // _SAMPLED_VALUES | 1  # odd, so that it does not keep to one column
    return values.detach().view(-1)[::stride][:_SAMPLED_VALUES]


class _Values:
    """A sample of one weight."""

    def __init__(self, values: torch.Tensor, step: int) -> None:
        self.first = values.clone()
        self.since = step
        self._has_moved = torch.zeros_like(values, dtype=torch.bool)
        self._had_gradient = torch.zeros_like(values, dtype=torch.bool)

    def fits(self, values: torch.Tensor) -> bool:
        first = self.first
        is_same_type = values.dtype is first.dtype and values.device == first.device
        return is_same_type and values.shape == first.shape

    def stuck(self, values: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Of the values that have had a gradient, the percentage that have never changed."""
        self._has_moved = self._has_moved | (values != self.first)
        self._had_gradient = self._had_gradient | (gradient != 0)
        stuck = self._had_gradient & ~self._has_moved
        return 100 * stuck.sum() // self._had_gradient.sum().clamp(min=1)


@dataclass
class _Stepped:
    since: int
    next_look: int = 0
    weights: dict[int, _Values] = field(default_factory=dict)


class RoundingProbe(Probe):
    events = (HalfStep,)
    subject = "weights in half precision"

    def install(self, undo: ExitStack) -> None:
        self._optimizers: dict[int, _Stepped] = {}
        self.recorder.gradients.before_step.append(self.guarded(self._step_begins))

    def _step_begins(self, optimizer: Optimizer) -> None:
        # Another optimizer may keep what was rounded away, and add it later.
        if not type(optimizer).step.__module__.startswith("torch.optim."):
            return
        halves = _trained_halves(optimizer)
        if not halves:
            return
        number = self.recorder.optimizers.number(optimizer)
        for dead in self._optimizers.keys() - self.recorder.optimizers.living().keys():
            del self._optimizers[dead]
        step = self.history.step
        stepped = self._optimizers.setdefault(number, _Stepped(step))
        if step < stepped.next_look:
            return
        age = step - stepped.since
        stepped.next_look = step + min(age // 2, _LONGEST_GAP)
        dtype = str(halves[0].dtype).removeprefix("torch.")
        event = HalfStep(number, age, dtype, {})
        with hiding.unobserved():
            for weight in halves:
                stuck = self._measure(weight, stepped)
                if stuck:
                    event.stuck[id(weight)] = stuck
        self.emit(event)

    def _measure(self, weight: torch.Tensor, stepped: _Stepped) -> Answer | None:
        values = _sample(weight)
        gradient = _sample(self.recorder.gradients.of(weight))
        if values is None or gradient is None:
            return None
        known = stepped.weights.get(id(weight))
        if known is None or not known.fits(values):
            known = stepped.weights[id(weight)] = _Values(values, self.history.step)
        stuck = known.stuck(values, gradient)
        has_had_time = 2 * (self.history.step - known.since) > self.history.step - stepped.since
        return Answer(stuck) if has_had_time else None


def _trained_halves(optimizer: Optimizer) -> list[torch.Tensor]:
    halves = []
    for group in optimizer.param_groups:
        rate = group.get("lr")
        if not isinstance(rate, float) or rate == 0:
            continue
        for weight in group["params"]:
            if weight.dtype in _HALVES and weight.requires_grad:
                halves.append(weight)
    return halves

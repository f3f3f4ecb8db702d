"""The update under way: the gradients that it was given, and what it has done to the weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from gradsan.compare.recording.op_table import OpTable
from gradsan.compare.recording.weights import LiveWeight, precision_of
from gradsan.model.recording import Sketch, Update, WeightUpdate
from gradsan.observe.weights.fingerprints import Fingerprint

_WAYS_OF_COMPUTING = (
    "params",
    "param_names",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "initial_lr",
)
"""Entries of a group of parameters that do not say what a step does."""


@dataclass
class _Entry:
    weight: LiveWeight
    gradient: Sketch | None
    group: int | None
    values: Sketch | None = None
    fingerprint: Fingerprint | None = None
    """From when the values were sketched."""

    def read_values(self) -> Sketch:
        if self.values is None or self._may_have_changed():
            self.values = self.weight.values()
            self.fingerprint = Fingerprint(self.weight.holder)
        return self.values

    def _may_have_changed(self) -> bool:
        if self.fingerprint is None or self.fingerprint.sum is None:
            return True
        return bool(self.fingerprint.changed(self.weight.holder, wait=True).value)


class OpenUpdate:
    def __init__(self, number: int) -> None:
        self.number = number
        self.update = Update()
        self.table = OpTable(number)
        self.stepped: set[int] = set()
        """The ids of the optimizers."""
        self._entries: dict[str, _Entry] = {}
        self._by_hand: dict[str, _Entry] = {}
        """Weights that have a gradient and no optimizer. They count once they have moved."""

    def add_group(
        self, optimizer: Optimizer, group: dict[str, Any], weights: list[LiveWeight]
    ) -> None:
        # A fused optimizer gets gradients that are still scaled, and the GradScaler's factor.
        scale = getattr(optimizer, "grad_scale", None)
        settings = {
            name: _spelled(value) for name, value in group.items() if name not in _WAYS_OF_COMPUTING
        }
        settings["optimizer"] = type(optimizer).__name__
        if settings not in self.update.groups:
            self.update.groups.append(settings)
        for weight in weights:
            gradient = weight.gradient()
            if gradient is not None and scale is not None:
                gradient = [value / float(scale) for value in gradient]
            index = self.update.groups.index(settings)
            self._entries[weight.name] = _Entry(weight, gradient, index)
            self.update.precision = max(self.update.precision, precision_of(weight.holder))

    def add_by_hand(self, weight: LiveWeight, gradient: Sketch | None) -> None:
        if gradient is not None:
            self._by_hand[weight.name] = _Entry(weight, gradient, None)
            self.update.precision = max(self.update.precision, precision_of(weight.holder))

    def step_ends(self, weights: list[LiveWeight]) -> None:
        """Reads the values now: a program that ends here may first load or move its model."""
        for weight in weights:
            entry = self._entries.get(weight.name)
            if entry:
                entry.read_values()

    def has_moved_by_hand(self) -> bool:
        return any(entry.read_values() != entry.weight.settled for entry in self._by_hand.values())

    def close(self, *, program_goes_on: bool) -> Update:
        """A program may go on changing the weights after the step, as when it clamps them."""
        for name, entry in (self._by_hand | self._entries).items():
            values = entry.values
            if program_goes_on or values is None:
                values = entry.read_values()
            change = [new - old for new, old in zip(values, entry.weight.settled, strict=True)]
            entry.weight.settled = values
            if any(change):
                entry.weight.has_moved = True
            self.update.weights[name] = WeightUpdate(
                entry.gradient, change, math.hypot(*values), entry.group
            )
        return self.update


def _spelled(setting: object) -> str:
    if isinstance(setting, torch.Tensor) and setting.numel() == 1:
        setting = setting.item()
    if isinstance(setting, tuple | list):
        return f"({', '.join(map(_spelled, setting))})"
    if isinstance(setting, int | float) and not isinstance(setting, bool):
        return f"{setting:.6g}"
    return str(setting) if isinstance(setting, str | bool | None) else type(setting).__name__

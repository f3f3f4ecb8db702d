"""Whether a backward agrees with its forward, along a few random directions."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

TOLERANCE = 0.02
"""A backward may be approximate on purpose, as a truncated series is."""
_DIRECTIONS = 4
_STEPS = (1e-6, 1e-5, 1e-4, 1e-3, 3e-3, 1e-2)
Run = Callable[[list[Any]], Any]


class Disagreement(NamedTuple):
    """The last fields of a WrongGradient."""

    argument: int
    given: float | None
    expected: float
    error: float
    factor: float | None


@dataclass
class Probe:
    """A Function at one point, with a random weight for each element of its results."""

    run: Run
    arguments: Sequence[Any]
    is_double: bool

    def __post_init__(self) -> None:
        self.chance = torch.Generator().manual_seed(0)
        self.outputs = [output.detach() for output in self._outputs(self._copies())]
        self.weights = [self.noise(output) for output in self.outputs]

    def noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self.chance, device="cpu").to(like)

    def _copies(self) -> list[Any]:
        def copied(value: Any) -> Any:
            if not torch.is_tensor(value):
                value = copy.deepcopy(value)
                return (
                    value.double()
                    if self.is_double and isinstance(value, torch.nn.Module)
                    else value
                )
            own = value.detach().to(
                torch.float64 if self.is_double and value.is_floating_point() else value.dtype
            )
            return own.clone().requires_grad_(value.requires_grad and value.is_floating_point())

        return [copied(value) for value in self.arguments]

    def _outputs(self, inputs: list[Any]) -> list[torch.Tensor]:
        result = self.run(
            [one.clone() if torch.is_tensor(one) else one for one in inputs]
        )  # it may write to them
        outputs = result if isinstance(result, tuple) else (result,)
        return [
            one
            for one in outputs
            if torch.is_tensor(one) and one.requires_grad and one.is_floating_point()
        ]

    def gradients(self, scale: float = 1.0) -> dict[int, torch.Tensor | None]:
        inputs = self._copies()
        wanted = {
            i: one for i, one in enumerate(inputs) if torch.is_tensor(one) and one.requires_grad
        }
        weights = [scale * weight for weight in self.weights]
        found = torch.autograd.grad(
            self._outputs(inputs), [*wanted.values()], weights, allow_unused=True
        )
        return dict(zip(wanted, found, strict=True))

    def point(self, argument: int) -> torch.Tensor:
        tensor: torch.Tensor = self._copies()[argument].detach()
        return tensor

    def slope(self, argument: int, direction: torch.Tensor) -> float | None:
        """None if no two sizes of step agree, as at a kink, or if the two sides of the point disagree."""

        def change(step: float) -> float:
            inputs = self._copies()
            inputs[argument] = inputs[argument] + step * direction
            triples = zip(self._outputs(inputs), self.outputs, self.weights, strict=True)
            return sum(_dot(new.detach() - old, weight) for new, old, weight in triples) / step

        is_exact = all(output.dtype is torch.float64 for output in self.outputs) and self.is_double
        sides = ((change(step), change(-step)) for step in (_STEPS if is_exact else _STEPS[2:]))
        for (ahead, behind), wider in pairwise(sides):
            slope = (ahead + behind) / 2
            if max(abs(slope - sum(wider) / 2), abs(ahead - behind) / 4) <= TOLERANCE / 8 * abs(
                slope
            ):
                return slope
        return None


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    """In float64, and so on the CPU: Apple's GPUs have no such type."""
    return float((first.cpu().double() * second.cpu().double()).sum())


def compare(run: Run, arguments: Sequence[Any]) -> Disagreement | None:
    """The input whose gradient is off most. None also if the backward is a stand-in on purpose."""
    try:
        gradients = (probe := Probe(run, arguments, True)).gradients()
    except (
        RuntimeError,
        TypeError,
    ):  # its kernels may take one dtype only, or its device has no float64
        gradients = (probe := Probe(run, arguments, False)).gradients()
    if _is_on_purpose(probe, gradients):
        return None
    found = []
    for argument, gradient in gradients.items():
        point = probe.point(argument)
        size = float(point.abs().mean()) or 1.0
        directions = [size * probe.noise(point) for _ in range(_DIRECTIONS)]
        slopes = [
            (one, slope) for one in directions if (slope := probe.slope(argument, one)) is not None
        ]
        expected = torch.tensor([slope for _, slope in slopes], dtype=torch.float64, device="cpu")
        along = [0.0 if gradient is None else _dot(gradient, one) for one, _ in slopes]
        given = torch.tensor(along, dtype=torch.float64, device="cpu")
        if len(slopes) < _DIRECTIONS - 1 or not given.isfinite().all():
            continue
        if not expected.any():
            if given.abs().max() > 1e-6:
                return None  # a step function, with a slope made up for it
        elif (
            error := float((given - expected).norm() / expected.norm())
        ) > TOLERANCE and expected.norm() > 1e-6:
            worst, factor = (
                int((given - expected).abs().argmax()),
                float(given @ expected / (expected @ expected)),
            )
            is_scaled = (
                point.numel() > 1 and (given - factor * expected).norm() < 1e-3 * given.norm()
            )
            slope = None if gradient is None else float(given[worst])
            found.append(
                Disagreement(
                    argument, slope, float(expected[worst]), error, factor if is_scaled else None
                )
            )
    return max(found, key=lambda one: one.error, default=None)


def _is_on_purpose(probe: Probe, gradients: dict[int, torch.Tensor | None]) -> bool:
    """Reversal and scaling layers compute nothing, straight-through ones hand the gradient on, and clipping ones are
    not linear in it. None of those tries to be a derivative."""

    def same(a: torch.Tensor | None, b: torch.Tensor) -> bool:
        return (
            a is not None
            and a.shape == b.shape
            and torch.allclose(a, b.to(a), rtol=1e-4, atol=1e-7)
        )

    points, given = (
        [*map(probe.point, gradients)],
        {i: one for i, one in gradients.items() if one is not None},
    )
    if all(any(same(point, output) for point in points) for output in probe.outputs):
        return True
    if given and all(any(same(one, weight) for weight in probe.weights) for one in given.values()):
        return True
    larger = probe.gradients(-1024.0)
    finite = {i: one for i, one in given.items() if one.isfinite().all()}
    # One that ignores the incoming gradient is not linear in it either, and is wrong.
    return not all(
        same(larger[i], -1024 * one) or same(larger[i], one) for i, one in finite.items()
    )

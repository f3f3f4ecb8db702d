"""Whether a backward agrees with its forward, along a few random directions."""

import copy
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch

TOLERANCE = 0.02
"""A backward may be approximate on purpose, as a truncated series is."""
_DIRECTIONS = 4
_FLOAT32_STEPS = (1e-4, 1e-3, 3e-3, 1e-2)
_FLOAT64_STEPS = (1e-6, 1e-5, *_FLOAT32_STEPS)
_NEGLIGIBLE_SLOPE = 1e-6
_LARGE_FACTOR = -1024.0
Run = Callable[[list[Any]], Any]
Gradients = dict[int, torch.Tensor | None]
"""By the position of each argument that requires grad."""


class Disagreement(NamedTuple):
    """The last fields of a WrongGradient."""

    argument: int
    given: float | None
    expected: float
    error: float
    factor: float | None


class _Slopes(NamedTuple):
    """Along each direction: what the backward gives, and what the forward shows."""

    given: torch.Tensor
    expected: torch.Tensor


class _AtOnePoint:
    """A Function at one point. A random weight for each result makes a single number of them."""

    def __init__(self, run: Run, arguments: Sequence[Any], *, is_double: bool) -> None:
        self._run = run
        self._arguments = arguments
        self._is_double = is_double
        self._generator = torch.Generator().manual_seed(0)
        self.outputs = [output.detach() for output in self._outputs(self._copies())]
        self.weights = [self.noise(output) for output in self.outputs]

    def noise(self, like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=self._generator, device="cpu").to(like)

    def _copies(self) -> list[Any]:
        return [self._copy(argument) for argument in self._arguments]

    def _copy(self, value: Any) -> Any:
        if not torch.is_tensor(value):
            value = copy.deepcopy(value)
            if self._is_double and isinstance(value, torch.nn.Module):
                value = value.double()
            return value
        tensor = value.detach()
        if not tensor.is_floating_point():
            return tensor.clone()
        if self._is_double:
            tensor = tensor.double()
        return tensor.clone().requires_grad_(value.requires_grad)

    def _outputs(self, inputs: list[Any]) -> list[torch.Tensor]:
        # The Function may write to its inputs, which a leaf does not allow.
        result = self._run([x.clone() if torch.is_tensor(x) else x for x in inputs])
        outputs = result if isinstance(result, tuple) else (result,)
        return list(filter(_is_differentiable, outputs))

    def gradients(self, scale: float = 1.0) -> Gradients:
        inputs = self._copies()
        wanted = {index: x for index, x in enumerate(inputs) if _is_differentiable(x)}
        weights = [scale * weight for weight in self.weights]
        outputs = self._outputs(inputs)
        gradients = torch.autograd.grad(outputs, [*wanted.values()], weights, allow_unused=True)
        return dict(zip(wanted, gradients, strict=True))

    def point(self, argument: int) -> torch.Tensor:
        tensor: torch.Tensor = self._copies()[argument].detach()
        return tensor

    def slope(self, argument: int, direction: torch.Tensor) -> float | None:
        """None at a kink, where the two sides differ, or if no two sizes of step agree."""
        is_exact = self._is_double and all(y.dtype is torch.float64 for y in self.outputs)
        steps = _FLOAT64_STEPS if is_exact else _FLOAT32_STEPS
        sides = (self._both_sides(argument, direction, step) for step in steps)
        for (ahead, behind), wider in pairwise(sides):
            slope = (ahead + behind) / 2
            between_steps = abs(slope - sum(wider) / 2)
            between_sides = abs(ahead - behind) / 4
            if max(between_steps, between_sides) <= TOLERANCE / 8 * abs(slope):
                return slope
        return None

    def _both_sides(
        self, argument: int, direction: torch.Tensor, step: float
    ) -> tuple[float, float]:
        return self._quotient(argument, direction, step), self._quotient(argument, direction, -step)

    def _quotient(self, argument: int, direction: torch.Tensor, step: float) -> float:
        inputs = self._copies()
        inputs[argument] = inputs[argument] + step * direction
        change = 0.0
        for new, old, weight in zip(self._outputs(inputs), self.outputs, self.weights, strict=True):
            change += _dot(new.detach() - old, weight)
        return change / step


def _is_differentiable(value: Any) -> bool:
    return torch.is_tensor(value) and value.requires_grad and value.is_floating_point()


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    """In float64, and so on the CPU: Apple's GPUs have no such type."""
    return float((first.cpu().double() * second.cpu().double()).sum())


def compare(run: Run, arguments: Sequence[Any]) -> Disagreement | None:
    """The input whose gradient is off most. None also if the backward is a stand-in on purpose."""
    try:
        function = _AtOnePoint(run, arguments, is_double=True)
        gradients = function.gradients()
    except (RuntimeError, TypeError):
        # Its kernels may take one dtype only, or its device has no float64.
        function = _AtOnePoint(run, arguments, is_double=False)
        gradients = function.gradients()
    if _is_on_purpose(function, gradients):
        return None
    disagreements = []
    for argument, gradient in gradients.items():
        point = function.point(argument)
        slopes = _slopes(function, argument, point, gradient)
        if slopes is None:
            continue
        is_flat = not slopes.expected.any()
        if is_flat and slopes.given.abs().max() > _NEGLIGIBLE_SLOPE:
            return None  # a step function, with a slope that was made up for it
        disagreement = _disagreement(argument, point, gradient, slopes)
        if disagreement:
            disagreements.append(disagreement)
    return max(disagreements, key=lambda disagreement: disagreement.error, default=None)


def _slopes(
    function: _AtOnePoint, argument: int, point: torch.Tensor, gradient: torch.Tensor | None
) -> _Slopes | None:
    """None if too few of them can be measured."""
    size = float(point.abs().mean()) or 1.0
    directions = [size * function.noise(point) for _ in range(_DIRECTIONS)]
    given = []
    expected = []
    for direction in directions:
        slope = function.slope(argument, direction)
        if slope is not None:
            expected.append(slope)
            given.append(0.0 if gradient is None else _dot(gradient, direction))
    if len(expected) < _DIRECTIONS - 1 or not all(map(math.isfinite, given)):
        return None
    return _Slopes(*torch.tensor([given, expected], dtype=torch.float64, device="cpu"))


def _disagreement(
    argument: int, point: torch.Tensor, gradient: torch.Tensor | None, slopes: _Slopes
) -> Disagreement | None:
    given, expected = slopes
    if not expected.norm() > _NEGLIGIBLE_SLOPE:
        return None
    error = float((given - expected).norm() / expected.norm())
    if not error > TOLERANCE:
        return None
    worst = int((given - expected).abs().argmax())
    slope = None if gradient is None else float(given[worst])
    factor = float(given @ expected / (expected @ expected))
    # Any two slopes of a single number differ by some factor, so that would say nothing.
    is_scaled = point.numel() > 1 and (given - factor * expected).norm() < 1e-3 * given.norm()
    return Disagreement(
        argument, slope, float(expected[worst]), error, factor if is_scaled else None
    )


def _is_on_purpose(function: _AtOnePoint, gradients: Gradients) -> bool:
    """Whether the backward does not try to be a derivative."""
    # A layer that reverses or scales the gradient computes nothing in its forward.
    points = list(map(function.point, gradients))
    if all(_is_among(points, output) for output in function.outputs):
        return True
    # A straight-through estimator hands the gradient on.
    given = {index: gradient for index, gradient in gradients.items() if gradient is not None}
    if given and all(_is_handed_on(gradient, function) for gradient in given.values()):
        return True
    # A layer that clips is not linear in the gradient. Nor is one that ignores it, which is wrong.
    larger = function.gradients(_LARGE_FACTOR)
    for index, gradient in given.items():
        if not gradient.isfinite().all():
            continue
        is_linear = _is_close(larger[index], _LARGE_FACTOR * gradient)
        if not is_linear and not _is_close(larger[index], gradient):
            return True
    return False


def _is_among(points: list[torch.Tensor], output: torch.Tensor) -> bool:
    return any(_is_close(point, output) for point in points)


def _is_handed_on(gradient: torch.Tensor, function: _AtOnePoint) -> bool:
    return any(_is_close(gradient, weight) for weight in function.weights)


def _is_close(first: torch.Tensor | None, second: torch.Tensor) -> bool:
    if first is None or first.shape != second.shape:
        return False
    return torch.allclose(first, second.to(first), rtol=1e-4, atol=1e-7)

"""Arithmetic on sketches. None stands for a tensor of zeros."""

import math

from gradsan.model.recording import SKETCH_SIZE, Sketch

ZEROS = [0.0] * SKETCH_SIZE


def _or_zeros(sketch: Sketch | None) -> Sketch:
    return sketch or ZEROS


def norm(sketch: Sketch | None) -> float:
    return math.hypot(*_or_zeros(sketch))


def is_finite(sketch: Sketch | None) -> bool:
    return math.isfinite(norm(sketch))


def distance(first: Sketch | None, second: Sketch | None) -> float:
    return math.dist(_or_zeros(first), _or_zeros(second))


def dot(first: Sketch | None, second: Sketch | None) -> float:
    return sum(a * b for a, b in zip(_or_zeros(first), _or_zeros(second), strict=True))


def plus(first: Sketch | None, second: Sketch | None) -> Sketch:
    return [a + b for a, b in zip(_or_zeros(first), _or_zeros(second), strict=True)]


def times(sketch: Sketch | None, factor: float) -> Sketch:
    return [value * factor for value in _or_zeros(sketch)]


def cosine(first: Sketch | None, second: Sketch | None) -> float:
    lengths = norm(first) * norm(second)
    return dot(first, second) / lengths if lengths else 0.0

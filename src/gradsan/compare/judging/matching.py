"""Which weight of the second run stands for which of the first."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsan.compare.judging import vectors
from gradsan.model.recording import Recording, Sketch, Weight

_SAME_START = 1e-5
_PARALLEL = 0.98


class Pair(NamedTuple):
    first: str
    second: str
    starts_alike: bool

    @property
    def name(self) -> str:
        return self.first or self.second


@dataclass
class Matching:
    pairs: list[Pair] = field(default_factory=list)
    """In the first run's order."""
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    lone: list[Pair] = field(default_factory=list)
    """Weights that get a gradient in one run, while the other has none left that could stand for them."""
    uncompared: int = 0
    """How many weights of the first run get a gradient, and may be in the second in another shape."""


class _Candidate(NamedTuple):
    name: str
    weight: Weight
    gradient: Sketch | None
    """The first that it got."""


def match(first: Recording, second: Recording) -> Matching:
    """Names alone mislead: a layer that is put into a Sequential gives its number to the next, whose shape may fit."""
    unmatched = _candidates(first)
    others: defaultdict[tuple[int, ...], dict[str, _Candidate]] = defaultdict(dict)
    for candidate in _candidates(second):
        others[_shape(candidate.weight)][candidate.name] = candidate
    pairs: dict[str, Pair] = {}
    for needs_name, fits in _RULES:
        for own in unmatched:
            alike = others[_shape(own.weight)]
            choices = [alike[own.name]] if own.name in alike else []
            other = next(
                (one for one in (choices if needs_name else alike.values()) if fits(own, one)), None
            )
            if other:
                pairs[own.name] = Pair(own.name, other.name, _start_alike(own, other))
                del alike[other.name]
        unmatched = [own for own in unmatched if own.name not in pairs]
    left = [other for alike in others.values() for other in alike.values()]
    found = Matching([pairs[name] for name in first.weights if name in pairs])
    found.only_in_first = [own.name for own in unmatched]
    found.only_in_second = [other.name for other in left]
    own_trained = [Pair(own.name, "", True) for own in unmatched if vectors.norm(own.gradient)]
    other_trained = [Pair("", other.name, True) for other in left if vectors.norm(other.gradient)]
    if own_trained and other_trained:
        found.uncompared = len(own_trained)
    else:
        found.lone = own_trained + other_trained
    return found


def _candidates(recording: Recording) -> list[_Candidate]:
    gradients: dict[str, Sketch] = {}
    for update in recording.updates:
        for name, entry in update.weights.items():
            if entry.gradient is not None:
                gradients.setdefault(name, entry.gradient)
    return [
        _Candidate(name, weight, gradients.get(name)) for name, weight in recording.weights.items()
    ]


def _shape(weight: Weight) -> tuple[int, ...]:
    return tuple(length for length in weight.shape if length != 1)


def _start_alike(own: _Candidate, other: _Candidate) -> bool:
    """One may be the other's values, cast to half precision."""
    precisions = {own.weight.precision, other.weight.precision}
    tolerance = max(precisions) if len(precisions) > 1 else _SAME_START
    return vectors.distance(own.weight.start, other.weight.start) <= tolerance * vectors.norm(
        own.weight.start
    )


def _start_and_gradient_alike(own: _Candidate, other: _Candidate) -> bool:
    """Many biases start at zero. Their gradients tell them apart."""
    return _start_alike(own, other) and vectors.cosine(own.gradient, other.gradient) > _PARALLEL


def _start_alike_and_both_train(own: _Candidate, other: _Candidate) -> bool:
    """An averaged copy or a target network starts as the model does."""
    return own.gradient is not None and other.gradient is not None and _start_alike(own, other)


def _both_train(own: _Candidate, other: _Candidate) -> bool:
    return own.gradient is not None and other.gradient is not None


_RULES: list[tuple[bool, Callable[[_Candidate, _Candidate], bool]]] = [
    (True, _start_and_gradient_alike),
    (False, _start_and_gradient_alike),
    (True, _start_alike_and_both_train),
    (False, _start_alike_and_both_train),
    (True, _start_alike),
    (False, _start_alike),
    (True, lambda own, other: True),
    (False, _both_train),
]
"""Surest first. Each needs equal shapes, and says whether it also needs equal names."""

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

    def name_in(self, side: str) -> str:
        """Empty if that side has no such weight."""
        return self.first if side == "first" else self.second


@dataclass
class Matching:
    pairs: list[Pair] = field(default_factory=list)
    """In the first run's order."""
    only_in_first: list[str] = field(default_factory=list)
    only_in_second: list[str] = field(default_factory=list)
    lone: list[Pair] = field(default_factory=list)
    """Weights that get a gradient in one run, while the other has none left to match them."""
    uncompared: int = 0
    """How many trained weights of the first run may be in the second in another shape."""


class _Candidate(NamedTuple):
    name: str
    weight: Weight
    gradient: Sketch | None
    """The first that it got."""


class _Rule(NamedTuple):
    fits: Callable[[_Candidate, _Candidate], bool]
    needs_same_name: bool

    def choose(self, weight: _Candidate, by_name: dict[str, _Candidate]) -> _Candidate | None:
        if self.needs_same_name:
            namesake = by_name.get(weight.name)
            return namesake if namesake and self.fits(weight, namesake) else None
        for other in by_name.values():
            if self.fits(weight, other):
                return other
        return None


def match(first: Recording, second: Recording) -> Matching:
    """Names alone mislead: a layer that is put into a Sequential renumbers those after it."""
    unmatched = _candidates(first)
    by_shape: defaultdict[tuple[int, ...], dict[str, _Candidate]] = defaultdict(dict)
    for candidate in _candidates(second):
        by_shape[_shape(candidate.weight)][candidate.name] = candidate
    pairs: dict[str, Pair] = {}
    for rule in _RULES:
        for weight in unmatched:
            same_shape = by_shape[_shape(weight.weight)]
            other = rule.choose(weight, same_shape)
            if other:
                pairs[weight.name] = Pair(weight.name, other.name, _start_alike(weight, other))
                del same_shape[other.name]
        unmatched = [weight for weight in unmatched if weight.name not in pairs]
    matching = Matching([pairs[name] for name in first.weights if name in pairs])
    unmatched_in_second: list[_Candidate] = []
    for same_shape in by_shape.values():
        unmatched_in_second += same_shape.values()
    _note_unmatched(matching, unmatched, unmatched_in_second)
    return matching


def _note_unmatched(matching: Matching, first: list[_Candidate], second: list[_Candidate]) -> None:
    trained_in_first = []
    for weight in first:
        matching.only_in_first.append(weight.name)
        if vectors.norm(weight.gradient):
            trained_in_first.append(Pair(weight.name, "", starts_alike=True))
    trained_in_second = []
    for weight in second:
        matching.only_in_second.append(weight.name)
        if vectors.norm(weight.gradient):
            trained_in_second.append(Pair("", weight.name, starts_alike=True))
    if trained_in_first and trained_in_second:
        matching.uncompared = len(trained_in_first)
    else:
        matching.lone = trained_in_first + trained_in_second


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


def _start_alike(candidate: _Candidate, other: _Candidate) -> bool:
    """One may be the other's values, cast to half precision."""
    precisions = {candidate.weight.precision, other.weight.precision}
    tolerance = max(precisions) if len(precisions) > 1 else _SAME_START
    distance = vectors.distance(candidate.weight.start, other.weight.start)
    return distance <= tolerance * vectors.norm(candidate.weight.start)


def _start_and_gradient_alike(candidate: _Candidate, other: _Candidate) -> bool:
    """Many biases start at zero. Their gradients tell them apart."""
    return (
        _start_alike(candidate, other)
        and vectors.cosine(candidate.gradient, other.gradient) > _PARALLEL
    )


def _start_alike_and_both_train(candidate: _Candidate, other: _Candidate) -> bool:
    """An averaged copy or a target network starts as the model does."""
    return _both_train(candidate, other) and _start_alike(candidate, other)


def _both_train(candidate: _Candidate, other: _Candidate) -> bool:
    return candidate.gradient is not None and other.gradient is not None


_RULES = [
    _Rule(_start_and_gradient_alike, needs_same_name=True),
    _Rule(_start_and_gradient_alike, needs_same_name=False),
    _Rule(_start_alike_and_both_train, needs_same_name=True),
    _Rule(_start_alike_and_both_train, needs_same_name=False),
    _Rule(_start_alike, needs_same_name=True),
    _Rule(_start_alike, needs_same_name=False),
    _Rule(lambda first, second: True, needs_same_name=True),
    _Rule(_both_train, needs_same_name=False),
]
"""Surest first. Each also needs equal shapes."""

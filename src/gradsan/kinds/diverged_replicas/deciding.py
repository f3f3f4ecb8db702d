"""Which weights were meant to stay equal on several ranks, and have not."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from gradsan.model.ranks import RankLog, SharedWeight

_ENOUGH_SAMPLES = 3


class Split(NamedTuple):
    """Two samples in a row, by their numbers of updates, between which the ranks parted."""

    last_equal: int
    first_different: int


@dataclass
class Copies:
    """One weight on the ranks that have it."""

    weight: SharedWeight
    checksums: dict[int, dict[int, int]]
    """By rank, and then by the number of updates."""

    @cached_property
    def moments(self) -> list[int]:
        """The numbers of updates after which every rank has a checksum."""
        return sorted(set.intersection(*map(set, self.checksums.values())))

    def at(self, updates: int) -> dict[int, int]:
        return {rank: checksums[updates] for rank, checksums in self.checksums.items()}

    def agree_at(self, updates: int) -> bool:
        return len(set(self.at(updates).values())) == 1

    @property
    def began_equal(self) -> bool:
        return self.moments[:1] == [0] and self.agree_at(0)

    @property
    def moved_together(self) -> bool:
        """Whether the copies changed alike at least twice. Once may be chance."""
        checksums = self.checksums[min(self.checksums)]
        in_agreement = takewhile(self.agree_at, self.moments)
        return len({checksums[updates] for updates in in_agreement}) > 2

    @property
    def split(self) -> Split | None:
        """Set if the copies have differed ever since some moment."""
        moments = self.moments
        differing = [updates for updates in moments if not self.agree_at(updates)]
        if len(differing) < _ENOUGH_SAMPLES or differing != moments[-len(differing) :]:
            return None
        return Split(moments[-len(differing) - 1], differing[0])


@dataclass
class Divergence:
    log: RankLog
    copies: list[Copies]
    """The weights that differ, in the order in which they began to."""
    split: Split
    """That of the first weight."""


def divergences(logs: list[RankLog]) -> Iterator[Divergence]:
    """At most one for each optimizer."""
    for optimizer in sorted({log.optimizer for log in logs}):
        divergence = _divergence([log for log in logs if log.optimizer == optimizer])
        if divergence:
            yield divergence


def _divergence(logs: list[RankLog]) -> Divergence | None:
    has_several_jobs = len({log.rank for log in logs}) < len(logs)
    if has_several_jobs or any(log.exchanges_weights for log in logs):
        return None
    splits = []
    for copies in _meant_to_agree(_shared_weights(logs)):
        split = copies.split
        if split:
            splits.append((split, copies))
    if not splits:
        return None
    splits.sort(key=lambda pair: pair[0])
    earliest, _ = splits[0]
    return Divergence(logs[0], [copies for _, copies in splits], earliest)


def _shared_weights(logs: list[RankLog]) -> list[Copies]:
    by_key: dict[object, Copies] = {}
    for log in sorted(logs, key=lambda log: log.rank):
        for position, weight in enumerate(log.weights):
            key = (weight.key, weight.hardware, *weight.group)
            copies = by_key.setdefault(key, Copies(weight, {}))
            checksums = {sample.updates: sample.checksums[position] for sample in log.samples}
            copies.checksums[log.rank] = checksums
    return [copies for copies in by_key.values() if len(copies.checksums) > 1 and copies.moments]


def _meant_to_agree(weights: list[Copies]) -> Iterator[Copies]:
    """To begin equal is not enough: separate models may share a seed, and shards may be zeros."""
    equal = [copies for copies in weights if copies.began_equal]
    has_shards = len(equal) < len(weights)
    averages_by_hand = any(copies.moved_together and not copies.weight.group for copies in equal)
    for copies in equal:
        is_equal_by_chance = has_shards and copies.weight.began_constant
        is_averaged_by_hand = averages_by_hand and not is_equal_by_chance
        if copies.weight.group or copies.moved_together or is_averaged_by_hand:
            yield copies

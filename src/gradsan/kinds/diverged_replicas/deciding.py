"""Which weights were meant to stay equal on several ranks, and have not."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from gradsan.model.ranks import RankLog, SharedWeight

ENOUGH_SAMPLES = 3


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
        """Twice, so that checksums which are equal by chance do not count."""
        rank = min(self.checksums)
        return (
            len(
                {
                    self.checksums[rank][updates]
                    for updates in takewhile(self.agree_at, self.moments)
                }
            )
            > 2
        )

    @property
    def split(self) -> tuple[int, int] | None:
        """The last moment at which they agreed and the one after it, if they have differed ever since."""
        moments = self.moments
        differing = [updates for updates in moments if not self.agree_at(updates)]
        if len(differing) < ENOUGH_SAMPLES or differing != moments[-len(differing) :]:
            return None
        return moments[-len(differing) - 1], differing[0]


@dataclass
class Divergence:
    log: RankLog
    copies: list[Copies]
    """Those that split first come first."""
    last_equal: int
    first_different: int


def divergences(logs: list[RankLog]) -> Iterator[Divergence]:
    """One for each optimizer."""
    for optimizer in sorted({log.optimizer for log in logs}):
        own = [log for log in logs if log.optimizer == optimizer]
        has_several_jobs = len({log.rank for log in own}) < len(own)
        if has_several_jobs or any(log.exchanges_weights for log in own):
            continue
        every = _copies(own)
        splits = [(split, one) for one in _meant_to_agree(every) if (split := one.split)]
        if splits:
            splits.sort(key=lambda pair: pair[0])
            yield Divergence(own[0], [copies for _, copies in splits], *splits[0][0])


def _copies(logs: list[RankLog]) -> list[Copies]:
    found: dict[object, Copies] = {}
    for log in sorted(logs, key=lambda log: log.rank):
        for position, weight in enumerate(log.weights):
            copies = found.setdefault((weight.key, *weight.group), Copies(weight, {}))
            copies.checksums[log.rank] = {
                sample.updates: sample.checksums[position] for sample in log.samples
            }
    return [copies for copies in found.values() if len(copies.checksums) > 1 and copies.moments]


def _meant_to_agree(every: list[Copies]) -> Iterator[Copies]:
    """Ranks may also train models of their own from one seed, or hold shards that begin as zeros."""
    equal = [copies for copies in every if copies.began_equal]
    has_shards = len(equal) < len(every)
    averages_by_hand = any(copies.moved_together and not copies.weight.group for copies in equal)
    for copies in equal:
        is_equal_by_chance = has_shards and copies.weight.began_constant
        if (
            copies.weight.group
            or copies.moved_together
            or (averages_by_hand and not is_equal_by_chance)
        ):
            yield copies

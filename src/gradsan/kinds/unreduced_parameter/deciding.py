"""Whether a model that DDP has wrapped is trained where the wrapper's hooks do not reach it."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Replica
from gradsan.model.probed import Converted

ENOUGH_STEPS = 2


class Bypass(NamedTuple):
    replica: Replica
    call: Call
    leaves: frozenset[int]

    def is_disproved(self, seen: Context) -> bool:
        is_inspected = seen.history.ledger.last("inspected", self.leaves)
        return self.replica.was_called or bool(is_inspected) or self.is_averaged_by_hand(seen)

    def is_averaged_by_hand(self, seen: Context) -> bool:
        """The program may average the gradients or the weights itself, as local SGD does."""
        return bool(seen.history.ledger.last("reduced", self.leaves))


class Bypasses:
    def __init__(self) -> None:
        self._calls: Counter[Replica] = Counter()
        """How many traced calls have reached a model whose wrapper has never run."""
        self._judged: set[Replica] = set()

    def find(self, call: Call, seen: Context) -> Iterator[Bypass]:
        if not (call.traced and call.accumulates):
            return
        for replica in seen.history.replicas:
            reached = (call.leaves or frozenset()) & replica.uses.keys()
            if not reached or replica.ranks == 1 or replica.was_called or replica in self._judged:
                continue
            self._calls[replica] += 1
            if self._calls[replica] >= ENOUGH_STEPS and _is_trained(reached, seen):
                self._judged.add(replica)
                yield Bypass(replica, call, reached)


class Conversions:
    def __init__(self) -> None:
        self._first: dict[Replica, Converted] = {}

    def note(self, converted: Converted) -> bool:
        """Whether it matters."""
        if converted.replica.ranks > 1:
            self._first.setdefault(converted.replica, converted)
        return converted.replica in self._first

    def trained_by(self, call: Call, seen: Context) -> Iterator[Converted]:
        for replica, converted in list(self._first.items()):
            wrappers = [
                one for one in seen.history.replicas if not converted.leaves.isdisjoint(one.names)
            ]
            if wrappers[-1:] != [replica]:  # it was wrapped anew
                del self._first[replica]
            elif call.accumulates and converted.leaves & (call.leaves or frozenset()):
                del self._first[replica]
                yield converted


def _is_trained(leaves: frozenset[int], seen: Context) -> bool:
    return any(
        leaf.optimizers & seen.history.stepping
        for key, leaf in seen.leaves().items()
        if key in leaves
    )

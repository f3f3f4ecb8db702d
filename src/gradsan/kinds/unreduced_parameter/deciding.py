"""Why DDP waits for a gradient, and whether a model is trained out of the reach of DDP's hooks."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Cut, Replica, Use
from gradsan.model.failures import Unreduced
from gradsan.model.history import History
from gradsan.model.probed import Converted

_ENOUGH_STEPS = 2


@dataclass
class MissingGradient:
    """What the trace shows of the first parameter whose gradient DDP still waits for."""

    call: Call | None
    """The backward call that should have given the gradient."""
    use: Use | None
    """The last traced op that took the parameter."""
    was_used_in_step: bool
    cut: Cut | None
    """The cut between the parameter and the call's loss."""

    @property
    def is_untraced(self) -> bool:
        return self.call is not None and not self.call.traced


def missing_gradient(failure: Unreduced, history: History) -> MissingGradient:
    leaf = failure.leaves[0]
    use = failure.replica.uses.get(leaf)
    calls = [call for call in history.calls if not call.nested]
    if not calls:
        return MissingGradient(None, use, use is not None, None)
    call = calls[-1]
    step_began = history.step_began(call)
    was_used_in_step = use is not None and use.before >= step_began
    for cut in history.traced(Cut, step_began):
        if leaf in cut.leaves and cut in call.cuts:
            return MissingGradient(call, use, was_used_in_step, cut)
    return MissingGradient(call, use, was_used_in_step, None)


class Bypass(NamedTuple):
    """A call has filled the gradients of these leaves without DDP's hooks."""

    replica: Replica
    call: Call
    leaves: frozenset[int]

    def is_disproved(self, seen: Context) -> bool:
        if self.replica.was_called or self.is_averaged_by_hand(seen):
            return True
        return bool(seen.history.ledger.last("inspected", self.leaves))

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
            if replica.ranks == 1 or replica.was_called or replica in self._judged:
                continue
            reached = frozenset(replica.uses.keys() & (call.leaves or ()))
            if not reached:
                continue
            self._calls[replica] += 1
            if self._calls[replica] >= _ENOUGH_STEPS and _is_trained(reached, seen):
                self._judged.add(replica)
                yield Bypass(replica, call, reached)


class Conversions:
    def __init__(self) -> None:
        self._first: dict[Replica, Converted] = {}

    def note(self, converted: Converted) -> bool:
        """Gives whether the conversion matters. With one rank there is nothing to average."""
        if converted.replica.ranks > 1:
            self._first.setdefault(converted.replica, converted)
        return converted.replica in self._first

    def trained_by(self, call: Call, seen: Context) -> Iterator[Converted]:
        for replica, converted in list(self._first.items()):
            if _last_wrapper(converted.leaves, seen.history) is not replica:  # wrapped anew
                del self._first[replica]
            elif call.accumulates and converted.leaves.intersection(call.leaves or ()):
                del self._first[replica]
                yield converted


def _last_wrapper(leaves: frozenset[int], history: History) -> Replica | None:
    for replica in reversed(history.replicas):
        if not leaves.isdisjoint(replica.names):
            return replica
    return None


def _is_trained(leaves: frozenset[int], seen: Context) -> bool:
    states = seen.leaves()
    return any(states[leaf].optimizers & seen.history.stepping for leaf in leaves & states.keys())

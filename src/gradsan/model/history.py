"""The events of one process, as far back as they are remembered."""

from collections import deque
from dataclasses import dataclass, field
from typing import TypeVar

from gradsan.model.events import Call, OptimizerBuilt, ParameterMade, Replica, Traced, Update
from gradsan.model.ledger import Ledger
from gradsan.model.site import Site, Stack

REMEMBERED = 512
REMEMBERED_TRACE = 4096
T = TypeVar("T", bound=Traced)


@dataclass(slots=True)
class History:
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    updates: deque[Update] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    trace: deque[Traced] = field(default_factory=lambda: deque(maxlen=REMEMBERED_TRACE))
    begun: int = 0
    """How many backward calls have begun."""
    step: int = 0
    last_made: dict[Stack, int] = field(default_factory=dict)
    """For each stack that has made nodes, how many calls had begun when it last did."""
    freers: dict[Site, Stack] = field(default_factory=dict)
    """The call that was last seen to free the nodes of a site."""
    held_graphs: dict[str, Stack] = field(default_factory=dict)
    """For each attribute that was seen to hold a tensor with a graph, where that was made."""
    optimizers: dict[int, OptimizerBuilt] = field(default_factory=dict)
    stepping: set[int] = field(default_factory=set)
    """The optimizers that have taken a step."""
    parameters: dict[int, ParameterMade] = field(default_factory=dict)
    update_count: int = 0
    ledger: Ledger = field(default_factory=Ledger)
    out_of_place_updates: dict[int, Stack] = field(default_factory=dict)
    """Where a new tensor was computed from a leaf and a gradient, as by `w - lr * w.grad`."""
    replicas: list[Replica] = field(default_factory=list)
    explained: set[int] = field(default_factory=set)
    """The leaves whose lack of a gradient some finding accounts for. Detectors add to it."""
    stores: dict[str, Site] = field(default_factory=dict)
    """For a collection of graphs, by name, the line that was seen to add to it."""

    def traced(self, kind: type[T], since: int = 0) -> list[T]:
        """The events of a kind, oldest first, from the time when `since` calls had begun."""
        return [
            event for event in list(self.trace) if isinstance(event, kind) and event.before >= since
        ]

    def updates_since(self, call_index: int) -> list[Update]:
        return [update for update in self.updates if update.before > call_index]

    def stepped_since(self, step: int) -> set[int]:
        """The optimizers that have taken a step in this step of the run, or after it."""
        return {update.optimizer for update in self.updates if update.step >= step}

    def step_began(self, call: Call) -> int:
        """How many calls had begun when the call's step did."""
        return max((other.index + 1 for other in self.calls if other.step < call.step), default=0)

    def ways_to(self, call: Call, *others: Call) -> list[Site]:
        """The callers that tell a call from others that reach the same line, innermost first."""
        forks = set()
        for other in (*self.calls, *others):
            if other.stack[:1] == call.stack[:1]:
                forks.add(_first_difference(call.stack, other.stack))
        return [site for site in dict.fromkeys(call.stack) if site in forks]

    def leaves_of(self, call: Call) -> frozenset[int]:
        """What the call filled, or else what its line filled when that was last walked."""
        for other in (call, *reversed(self.calls)):
            if other.stack == call.stack and other.leaves is not None:
                return other.leaves
        return frozenset()

    def depends_of(self, call: Call) -> frozenset[int] | None:
        """The leaves of its graph, or else of its line's when that was last walked."""
        for other in (call, *reversed(self.calls)):
            if other.stack == call.stack and other.depends is not None:
                return other.depends
        return None


def _first_difference(stack: Stack, other: Stack) -> Site | None:
    for site, other_site in zip(stack, other, strict=False):
        if site != other_site:
            return site
    return None

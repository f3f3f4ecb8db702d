"""What a program did: its backward calls and optimizer steps."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsan.model.site import Site, Stack

REMEMBERED = 512


@dataclass(slots=True, eq=False)
class Call:
    """One call of backward() or grad()."""

    index: int
    step: int
    stack: Stack
    accumulates: bool = True
    retains: bool = False
    creates: bool = False
    library: str | None = None
    """The package that made the call on the user's behalf."""
    nested: bool = False
    """Made from inside another backward pass, as a reentrant checkpoint does."""
    thread: int = 0
    cell: int | None = None
    sequences: range = range(0)
    """The sequence numbers of the nodes that the pass itself made."""
    worker_sequence: int | None = None
    """Where they start instead, if a device's thread made them: it counts on its own."""
    top_sequence: int = 0
    leaves: frozenset[int] | None = None
    """The leaves that it reached; None if its graph was not walked."""
    depends: frozenset[int] | None = None
    """All leaves of its graph, whether it filled their .grad or not."""
    inputs: frozenset[int] = frozenset()

    @property
    def api(self) -> str:
        return "backward()" if self.accumulates else "grad()"


class Update(NamedTuple):
    """One optimizer step, taken after `before` calls had begun."""

    optimizer: int
    before: int
    step: int
    site: Site | None
    sequence: int = 0
    """Nodes with a lower sequence number were made before it."""


@dataclass(slots=True)
class History:
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    updates: deque[Update] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    last_made: dict[Stack, int] = field(default_factory=dict)
    """For each stack that has made nodes, how many calls had begun when it last did."""
    freers: dict[Site, Stack] = field(default_factory=dict)
    """The call that was last seen to free the nodes of a site."""
    optimizers: dict[int, Stack] = field(default_factory=dict)
    """Where each optimizer was built."""

    def updates_since(self, call_index: int) -> list[Update]:
        return [update for update in self.updates if update.before > call_index]

    def ways_to(self, call: Call, *others: Call) -> list[Site]:
        """The callers that tell a call from those that reach the same line another way, innermost first."""
        rivals = {other.stack for other in (*self.calls, *others) if other.stack[:1] == call.stack[:1]}
        forks = {next((a for a, b in zip(call.stack, rival, strict=False) if a != b), None) for rival in rivals}
        return [site for site in dict.fromkeys(call.stack) if site in forks]

    def leaves_of(self, call: Call) -> frozenset[int]:
        """What the call reached, or else what its line reached when that was last looked at."""
        alike = (other for other in (call, *reversed(self.calls)) if other.stack == call.stack)
        return next((other.leaves for other in alike if other.leaves is not None), frozenset())

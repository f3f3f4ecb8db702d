"""Finds a step that also follows the loss of another optimizer.

In a GAN, the generator's loss goes through the discriminator, and fills its .grad on the way. If
that is not cleared, the discriminator's next step follows both losses. A trunk that two losses
share is no such case: neither of them passes through a head that it does not train.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.kinds.step_order.deciding.grads import Cycle
from gradsan.model.events import Call, Update
from gradsan.model.graph import Graph, Node
from gradsan.model.site import Stack


class Route(NamedTuple):
    """The gradient of a line passes the layers of one optimizer on its way to those of another."""

    line: Stack
    through: int
    to: int


class ForeignGradients:
    def __init__(self) -> None:
        self._route_exists: dict[Route, bool | None] = {}
        """None until the route's line calls backward again, and its graph can be looked at."""

    def look_at_graph(self, call: Call, seen: Context) -> None:
        for route, exists in self._route_exists.items():
            if exists is None and route.line == call.stack:
                self._route_exists[route] = _exists(route, seen.scene(named=False).graph)

    def find(self, cycle: Cycle, followed_by: dict[Call, list[Update]]) -> tuple[Call | None, bool]:
        """The call that left a foreign gradient, and whether a later graph may yet show one."""
        optimizer = cycle.update.optimizer
        is_undecided = False
        for call, other in _calls_of_other_optimizers(cycle, followed_by):
            routes = [
                Route(call.stack, through=optimizer, to=other),
                Route(cycle.calls[-1].stack, through=other, to=optimizer),
            ]
            answers = [self._route_exists.setdefault(route, None) for route in routes]
            if any(answers):
                return call, False
            if None in answers:
                is_undecided = True
        return None, is_undecided


def _calls_of_other_optimizers(
    cycle: Cycle, followed_by: dict[Call, list[Update]]
) -> Iterator[tuple[Call, int]]:
    """The cycle's calls that another optimizer had followed before the cycle's last call."""
    for call in cycle.calls:
        last = cycle.calls[-1]
        if call.stack == last.stack:
            continue
        for update in followed_by.get(call, ()):
            if update.optimizer != cycle.update.optimizer and update.before <= last.index:
                yield call, update.optimizer


def _exists(route: Route, graph: Graph) -> bool:
    lower = _layers_of(route.to, graph, but_not=route.through)
    upper = _layers_of(route.through, graph, but_not=route.to) - lower
    return not upper.isdisjoint(graph.above(lower)) and lower.isdisjoint(graph.above(upper))


def _layers_of(optimizer: int, graph: Graph, *, but_not: int) -> set[Node]:
    return losses.users(
        graph, lambda leaf: optimizer in leaf.optimizers and but_not not in leaf.optimizers
    )

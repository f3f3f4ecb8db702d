"""Which values a call uses after their weights have changed, and how each came to last."""

from collections.abc import Iterator
from enum import Enum, auto

from gradsan.kinds.common.reuse.deciding import MOST_VALUES, Reuse
from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.leaves import StaleNodes
from gradsan.model.scene import Scene
from gradsan.model.site import Stack


class Cause(Enum):
    AUTOCAST_CACHE = auto()
    CARRIED = auto()
    COMPUTED_ONCE = auto()


class StaleValues:
    """Gives each of them once."""

    def __init__(self) -> None:
        self.reported: set[Stack] = set()
        """The lines whose nodes some finding covers."""
        self.compared: set[tuple[Stack, int]] = set()
        self.growing: set[Stack] = set()
        """The calls whose graph gains a step each time, which makes comparing ever dearer."""

    def used_by(self, call: Call, seen: Context) -> Iterator[tuple[Cause, Reuse]]:
        if (
            not call.reruns
            or (call.library or "").startswith("torch.")
            or call.stack in self.growing
        ):
            return
        if (key := (call.stack, len(seen.history.last_made))) not in self.compared:
            self.compared.add(key)
            seen.walk_in(
                call.step + 1
            )  # the leaves are compared from now on, so a verdict takes one more step
        for stale in seen.stale_nodes():
            if (
                self._unreported(seen.scene(named=False), stale) and not seen.scene().plan().fails
            ):  # else it will raise
                yield from self._causes(self._unreported(seen.scene(), stale))

    def _unreported(self, scene: Scene, stale: StaleNodes) -> Reuse | None:
        graph = scene.graph
        affected = set(graph.above(graph.nodes[i] for i in stale.leaves))
        nodes = [
            node
            for i in stale.nodes
            if (node := graph.nodes[i]) in affected and node.stack not in self.reported
        ]
        return Reuse(scene, stale.earlier, nodes) if nodes else None

    def _causes(self, reuse: Reuse | None) -> Iterator[tuple[Cause, Reuse]]:
        if reuse is None:
            return
        self.reported.update(node.stack for node in reuse.spent)
        # A cast that outlives its step, with no variable holding it, is in autocast's cache.
        if all(
            node.op == "ToCopy" and not (node.holders or node.earlier_holders)
            for node in reuse.frontier
        ):
            yield Cause.AUTOCAST_CACHE, reuse
        elif reuse.across_steps and reuse.is_remade and not reuse.root_is_spent:
            self.growing.add(reuse.scene.call.stack)
            yield Cause.CARRIED, reuse
        else:
            lines = list(dict.fromkeys(node.stack for node in reversed(reuse.frontier)))
            for line in lines[:MOST_VALUES]:
                yield Cause.COMPUTED_ONCE, reuse.only(line)

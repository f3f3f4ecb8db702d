"""Which values a call uses after their weights have changed, and how each came to last."""

from collections.abc import Iterator
from enum import Enum, auto

from gradsan.kinds.common.reuse.deciding import MOST_VALUES, Reuse
from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.graph import Node
from gradsan.model.leaves import StaleNodes
from gradsan.model.scene import Scene
from gradsan.model.site import Stack


class Cause(Enum):
    AUTOCAST_CACHE = auto()
    CARRIED = auto()
    COMPUTED_ONCE = auto()


class StaleValues:
    def __init__(self) -> None:
        self._reported: set[Stack] = set()
        """The lines whose nodes some finding covers."""
        self._compared: set[tuple[Stack, int]] = set()
        """The calls whose leaves were compared, each with the number of lines that had run."""
        self._growing: set[Stack] = set()
        """The calls whose graph gains a step each time, which makes each comparison cost more."""

    def used_by(self, call: Call, seen: Context) -> Iterator[tuple[Cause, Reuse]]:
        """The stale values in the call's graph that have not been reported yet."""
        if not call.reruns or call.stack in self._growing:
            return
        if call.library and call.library.startswith("torch."):
            return
        key = (call.stack, len(seen.history.last_made))
        if key not in self._compared:
            self._compared.add(key)
            seen.walk_in(call.step + 1)  # the leaves are compared from now on, which takes a step
        for stale in seen.stale_nodes():
            if not self._unreported(seen.scene(named=False), stale):  # before paying for names
                continue
            scene = seen.scene()
            if scene.plan().fails:  # PyTorch's error will be diagnosed instead
                continue
            nodes = self._unreported(scene, stale)
            if nodes:
                self._reported.update(node.stack for node in nodes)
                yield from self._causes(Reuse(scene, stale.earlier, nodes))

    def _unreported(self, scene: Scene, stale: StaleNodes) -> list[Node]:
        graph = scene.graph
        above_changed = set(graph.above(graph.nodes[index] for index in stale.leaves))
        nodes = []
        for index in stale.nodes:
            node = graph.nodes[index]
            if node in above_changed and node.stack not in self._reported:
                nodes.append(node)
        return nodes

    def _causes(self, reuse: Reuse) -> Iterator[tuple[Cause, Reuse]]:
        if all(map(_is_in_autocast_cache, reuse.frontier)):
            yield Cause.AUTOCAST_CACHE, reuse
        elif reuse.across_steps and reuse.is_remade and not reuse.root_is_spent:
            self._growing.add(reuse.scene.call.stack)
            yield Cause.CARRIED, reuse
        else:
            lines = list(dict.fromkeys(node.stack for node in reversed(reuse.frontier)))
            for line in lines[:MOST_VALUES]:
                yield Cause.COMPUTED_ONCE, reuse.only(line)


def _is_in_autocast_cache(node: Node) -> bool:
    """A cast that outlives its step, with no variable holding it, can only be kept by autocast."""
    return node.op == "ToCopy" and not node.holders and not node.earlier_holders

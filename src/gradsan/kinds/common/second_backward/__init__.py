"""The detector for "Trying to backward through the graph a second time"."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.failures import FreedGraph
from gradsan.model.finding import Finding

if TYPE_CHECKING:
    from gradsan.kinds.common import unwatched
    from gradsan.kinds.common.reuse import explaining
    from gradsan.kinds.common.second_backward import deciding
else:
    unwatched = LazyModule("gradsan.kinds.common.unwatched")
    explaining = LazyModule("gradsan.kinds.common.reuse.explaining")
    deciding = LazyModule("gradsan.kinds.common.second_backward.deciding")


class SecondBackward(Detector):
    """The base of carried-state, computed-once and shared-graph, the three causes of the error.

    All three are asked about each such error, and the one that is its cause reports it.
    """

    needs: ClassVar[tuple[type, ...]] = (FreedGraph,)

    def finding(self, reuse: "explaining.NamedReuse") -> Finding:
        raise NotImplementedError

    def on_error(self, failure: FreedGraph, seen: Context) -> Iterable[Verdict]:
        scene = seen.scene()
        if "reuse" not in scene.shared:
            scene.shared["reuse"] = deciding.find_reuse(scene)
        reuse = scene.shared["reuse"]
        if reuse is None:
            guess = unwatched.second_backward(scene)
            if guess.kind == self.kind:
                yield guess
        elif deciding.cause(reuse) == self.kind:
            yield self.finding(explaining.NamedReuse(reuse))

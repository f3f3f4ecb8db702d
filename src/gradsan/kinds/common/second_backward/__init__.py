"""The detector that the three causes of "Trying to backward through the graph a second time" share."""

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
    """Each of the three kinds reports the error if it is the cause."""

    needs: ClassVar[tuple[type, ...]] = (FreedGraph,)

    def finding(self, reuse: "explaining.NamedReuse") -> Finding:
        raise NotImplementedError

    def on_error(self, failure: FreedGraph, seen: Context) -> Iterable[Verdict]:
        scene = seen.scene()
        if "reuse" not in scene.shared:
            scene.shared["reuse"] = deciding.find_reuse(scene)
        if (reuse := scene.shared["reuse"]) is None:
            guess = unwatched.second_backward(scene)
            if guess.kind == self.kind:
                yield guess
        elif deciding.cause(reuse) == self.kind:
            yield self.finding(explaining.NamedReuse(reuse))

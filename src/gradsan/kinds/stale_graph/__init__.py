"""stale-graph: a value is used again after what it comes from has changed.

You computed a value from the weights once, before the loop. The weights then change, but the value
does not. PyTorch raises no error if retain_graph=True keeps the value's graph, or if its ops save
no tensors. The same happens if `with torch.autocast(...)` is around the whole loop. Put it around
the forward pass only.

The mistake:

    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    penalty = weight.clone().pow(2).sum()
    for x in torch.randn(5, 3):
        (weight @ x + penalty).backward(retain_graph=True)
        optimizer.step()
        optimizer.zero_grad()

The fix computes it in every step, which makes retain_graph=True needless:

    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for x in torch.randn(5, 3):
        penalty = weight.clone().pow(2).sum()
        (weight @ x + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()

Not reported, because view() copies nothing, so its result changes with the weight:

    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    square = weight.view(2, 2)
    for x in torch.randn(5, 2):
        (square @ x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.kinds.stale_graph.deciding import Cause, StaleValues
from gradsan.model.events import Call

if TYPE_CHECKING:
    from gradsan.kinds.stale_graph import explaining
else:
    explaining = LazyModule("gradsan.kinds.stale_graph.explaining")


class StaleGraph(Detector):
    kind = "stale-graph"
    least_steps = 3

    def __init__(self) -> None:
        self._values = StaleValues()

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        for cause, reuse in self._values.used_by(call, seen):
            finding = explaining.finding(cause, reuse)
            if cause is Cause.CARRIED:  # it may turn out to be a graph-leak, which says more
                yield Provisional(finding)
            else:
                yield finding

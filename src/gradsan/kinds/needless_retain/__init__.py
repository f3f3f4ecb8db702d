"""needless-retain: no graph that is retained at this line is used again.

retain_graph=True keeps every saved tensor for as long as a variable holds the loss. In a loop, the
loss still exists during the next forward pass, so the saved tensors of two steps are in memory at
once.

The mistake:

    layer = nn.Linear(2, 1)
    for x in torch.randn(30, 4, 2):
        loss = layer(x).tanh().sum()
        loss.backward(retain_graph=True)

The fix removes it. No gradient changes:

    layer = nn.Linear(2, 1)
    for x in torch.randn(30, 4, 2):
        loss = layer(x).tanh().sum()
        loss.backward()

A line is judged as a whole, once it has run 12 times, and the finding is printed when the run ends,
since a later step may yet need the graph. Calls with create_graph=True are exempt.

Not reported, because all but the last call of this line need it:

    layer = nn.Linear(2, 3)
    for x in torch.randn(30, 2):
        for output in layer(x).tanh():
            output.backward(retain_graph=True)
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.kinds.needless_retain import deciding
from gradsan.model.events import Call
from gradsan.model.failures import Failure

if TYPE_CHECKING:
    from gradsan.kinds.needless_retain import explaining
else:
    explaining = LazyModule("gradsan.kinds.needless_retain.explaining")


class NeedlessRetain(Detector):
    kind = "needless-retain"
    needs = (Failure,)
    least_steps = deciding.ENOUGH_CALLS

    def __init__(self) -> None:
        self._lines = deciding.RetainingLines()

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        line = self._lines.needless(call, seen)
        if line:
            yield Provisional(explaining.finding(call, seen), unless=lambda _: line.is_needed)

    def on_error(self, failure: Failure, seen: Context) -> Iterable[Verdict]:
        self._lines.excuse_all()
        return ()

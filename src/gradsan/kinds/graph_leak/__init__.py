"""graph-leak: graphs pile up, because something keeps a tensor from every step.

A tensor holds its whole graph: every node, and all that they saved and no backward() has freed. A
list of losses, a running total or a running mean therefore grows by one graph in each step.

The mistake:

    layer, history = nn.Linear(2, 1), []
    for x in torch.randn(60, 4, 2):
        loss = layer(x).pow(2).mean()
        loss.backward()
        history.append(loss)

The fix stores the value without its graph. No gradient changes:

    layer, history = nn.Linear(2, 1), []
    for x in torch.randn(60, 4, 2):
        loss = layer(x).pow(2).mean()
        loss.backward()
        history.append(loss.detach())

A validation loop leaks in the same way if it keeps its outputs. Run it inside `with
torch.no_grad():`. After backward(create_graph=True), set .grad to None. If you wrote your own
torch.autograd.Function, store its output with ctx.save_for_backward(), and not as an attribute of
ctx.

A leak is found after 48 steps. A growing list is reported when the run ends, in case you drop its
old entries or a later backward() uses them. A finding says "round" for a pass of a loop that has no
backward() in it.

Not reported, because one backward() then uses them all:

    layer, terms = nn.Linear(2, 1), []
    for x in torch.randn(60, 4, 2):
        terms.append(layer(x).pow(2).mean())
    torch.stack(terms).sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.graph_leak.deciding.awaited import AwaitedLines
from gradsan.kinds.graph_leak.deciding.piles import Leak
from gradsan.kinds.graph_leak.deciding.spent import STEPS_AT_EXIT, STEPS_TO_REPORT, SpentGraphs
from gradsan.kinds.graph_leak.deciding.unused import UnusedGraphs
from gradsan.kinds.interface import Context, Detector, Provisional, Retraction, Verdict
from gradsan.model.events import Call, CellEnd, LongForward

if TYPE_CHECKING:
    from gradsan.kinds.graph_leak import explaining
else:
    explaining = LazyModule("gradsan.kinds.graph_leak.explaining")


class GraphLeak(Detector):
    kind = "graph-leak"
    needs = (LongForward, CellEnd)
    least_steps = STEPS_AT_EXIT

    def __init__(self) -> None:
        self._awaited = AwaitedLines()
        self._unused = UnusedGraphs(self._awaited)
        self._spent = SpentGraphs(self._awaited, self._unused)

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        leaks = self._unused.on_backward(seen)
        if not call.nested:
            leaks += self._spent.on_backward(call, seen)
        return _verdicts(leaks, seen) if leaks else ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self._awaited.learn_from(call, seen)
        self._unused.note_uses()
        return ()

    def on_event(self, event: LongForward | CellEnd, seen: Context) -> Iterable[Verdict]:
        leaks = self._unused.settle(seen)
        if isinstance(event, LongForward):
            leaks += self._unused.search(event.nodes, seen)
        return _verdicts(leaks, seen)

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        leaks = self._spent.on_end(seen) + self._unused.on_end(seen)
        if self._spent.is_undecided and not leaks:
            self.least_steps = STEPS_TO_REPORT + 1  # the next call counts them
        return _verdicts(leaks, seen)


def _verdicts(leaks: list[Leak], seen: Context) -> Iterable[Verdict]:
    for leak in leaks:
        if not leak.piles[0].unused:
            # A graph that grows in each step also runs its old nodes again. That is the same fault.
            for other in seen.findings():
                if other.kind == "stale-graph":
                    yield Retraction(other)
        finding = explaining.finding(leak, seen.history)
        if leak.unless:
            yield Provisional(finding, leak.likely, leak.unless)
        else:
            yield finding

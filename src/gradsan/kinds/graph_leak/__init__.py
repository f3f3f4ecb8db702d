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

A validation loop leaks in the same way if it keeps its outputs. Run it inside `with torch.no_grad():`.
After backward(create_graph=True), set .grad to None. If you wrote your own torch.autograd.Function,
store its output with ctx.save_for_backward(), and not as an attribute of ctx.

A leak is found after 48 steps. A growing list is reported when the run ends, in case you drop its old entries
or a later backward() uses them. A finding says "round" for a pass of a loop that has no backward() in it.

Not reported, because one backward() then uses them all:

    layer, terms = nn.Linear(2, 1), []
    for x in torch.randn(60, 4, 2):
        terms.append(layer(x).pow(2).mean())
    torch.stack(terms).sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.graph_leak import deciding
from gradsan.kinds.interface import Context, Detector, Provisional, Retraction, Verdict
from gradsan.model.events import Call, CellEnd, LongForward

if TYPE_CHECKING:
    from gradsan.kinds.graph_leak import explaining
else:
    explaining = LazyModule("gradsan.kinds.graph_leak.explaining")


class GraphLeak(Detector):
    kind = "graph-leak"
    needs = (LongForward, CellEnd)
    least_steps = deciding.STEPS_AT_EXIT

    def __init__(self) -> None:
        self.awaited = deciding.AwaitedLines()
        self.unused = deciding.UnusedGraphs(self.awaited)
        self.spent = deciding.SpentGraphs(self.awaited, self.unused)

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        leaks = self.unused.on_backward(seen)
        if not call.nested:
            leaks += self.spent.on_backward(call, seen)
        return _verdicts(leaks, seen) if leaks else ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self.awaited.learn_from(call, seen)
        self.unused.note_uses()
        return ()

    def on_event(self, event: LongForward | CellEnd, seen: Context) -> Iterable[Verdict]:
        leaks = self.unused.settle(seen)
        if isinstance(event, LongForward):
            leaks += self.unused.search(event.nodes, seen)
        return _verdicts(leaks, seen)

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        return _verdicts(self.spent.on_end(seen) + self.unused.on_end(seen), seen)


def _verdicts(leaks: list[deciding.Leak], seen: Context) -> Iterable[Verdict]:
    for leak in leaks:
        if not leak.piles[0].unused:  # a graph that grows by a step also runs its old nodes again
            yield from (
                Retraction(other) for other in seen.findings() if other.kind == "stale-graph"
            )
        finding = explaining.finding(leak, seen.history)
        yield Provisional(finding, leak.likely, leak.unless) if leak.unless else finding

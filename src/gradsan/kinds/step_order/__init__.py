"""step-order: zero_grad(), backward() and step() are missing or out of order.

backward() adds to .grad, step() reads it, and only zero_grad() clears it. Nothing raises if one of
them is missing or misplaced. The weights then stay still, or follow old gradients.

The mistake:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        layer(x).pow(2).mean().backward()
        optimizer.zero_grad()
        optimizer.step()

The fix clears, then computes, then steps:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        optimizer.step()

These mistakes are reported too:

- An optimizer steps, and backward() is never called.
- A gradient is never cleared, or an optimizer never steps, or stops stepping while nothing else
  learns.
- Your only optimizer has worked, and then finds its gradients cleared for 24 steps in a row.
- You add up gradients over several batches, but call zero_grad() for each, so only the last one
  counts.
- With two networks, the loss of one also fills the .grad of the other, and you do not clear that
  before the other's own backward(). This is common in GANs.

Not reported, because several gradients are added up on purpose before each step:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for number, x in enumerate(torch.randn(20, 4, 2), 1):
        layer(x).pow(2).mean().backward()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Retraction, Verdict
from gradsan.kinds.step_order.deciding import missing_calls
from gradsan.kinds.step_order.deciding.checker import OrderChecker
from gradsan.kinds.step_order.deciding.missing_calls import MissingStep
from gradsan.kinds.step_order.deciding.tally import ENOUGH_UPDATES
from gradsan.model.events import Call, GradWrite, HandUpdate, Update, ZeroGrad
from gradsan.model.finding import Finding

if TYPE_CHECKING:
    from gradsan.kinds.step_order import explaining
else:
    explaining = LazyModule("gradsan.kinds.step_order.explaining")


class StepOrder(Detector):
    kind = "step-order"
    needs = (Update, ZeroGrad, GradWrite, HandUpdate)
    least_steps = ENOUGH_UPDATES

    def __init__(self) -> None:
        self._checker = OrderChecker()
        self._missing_backward: Finding | None = None

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self._checker.grads.call_begins(call, seen)
        return ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        yield from self._late_findings(seen)
        if call.accumulates and not call.nested:
            for missing in self._checker.call_ends(call, seen):
                yield from _suspect_missing_step(missing, seen)

    def on_event(
        self, event: Update | ZeroGrad | GradWrite | HandUpdate, seen: Context
    ) -> Iterable[Verdict]:
        if isinstance(event, ZeroGrad | GradWrite):
            self._checker.grads.written(event)
            return
        fault = self._checker.updated(event, seen)
        if fault:
            yield explaining.wrong_order(fault, seen)
        if isinstance(event, Update) and event.before == 0:
            yield from self._suspect_missing_backward(event, seen)

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        return self._late_findings(seen)

    def _late_findings(self, seen: Context) -> Iterable[Verdict]:
        for fault in self._checker.late_faults():
            yield explaining.wrong_order(fault, seen)

    def _suspect_missing_backward(self, update: Update, seen: Context) -> Iterable[Verdict]:
        is_idle = missing_calls.steps_change_nothing(seen)
        if is_idle and not self._missing_backward:
            self._missing_backward = explaining.missing_backward(update)
            yield Provisional(self._missing_backward, unless=lambda now: now.history.begun)
        elif is_idle is False and self._missing_backward:
            yield Retraction(self._missing_backward)


def _suspect_missing_step(missing: MissingStep, seen: Context) -> Iterable[Verdict]:
    places = seen.places(missing.leaves)
    if all(leaf in places and places[leaf].in_eval_mode for leaf in missing.leaves):
        return
    finding = explaining.missing_step(missing, places, seen.history)
    yield Provisional(finding, unless=missing.is_disproved, awaits_turn=True)

"""step-order: zero_grad(), backward() and step() are missing or out of order.

backward() adds to .grad, step() reads it, and only zero_grad() clears it. Nothing raises if one of them
is missing or misplaced. The weights then stay still, or follow old gradients.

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
- A gradient is never cleared, or an optimizer never steps, or stops stepping while nothing else learns.
- Your only optimizer has worked, and then finds its gradients cleared for 24 steps in a row.
- You add up gradients over several batches, but call zero_grad() for each, so only the last one counts.
- With two networks, the loss of one also fills the .grad of the other, and you do not clear that before
  the other's own backward(). This is common in GANs.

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
from gradsan.kinds.step_order.deciding.order import ENOUGH_UPDATES, NoStep, Order, steps_idly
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
        self.order = Order()
        self.without_backward: Finding | None = None

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self.order.accounts.call_begins(call, seen)
        return ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        for misstep in self.order.late_missteps():
            yield explaining.of_misstep(misstep, seen)
        if call.accumulates and not call.nested:
            for found in self.order.call_ends(call, seen):
                yield from _suspect(found, seen)

    def on_event(
        self, event: Update | ZeroGrad | GradWrite | HandUpdate, seen: Context
    ) -> Iterable[Verdict]:
        if misstep := self.order.note(event, seen):
            yield explaining.of_misstep(misstep, seen)
        if isinstance(event, Update) and not event.before:
            yield from self._suspect_no_backward(event, seen)

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        for misstep in self.order.late_missteps():
            yield explaining.of_misstep(misstep, seen)

    def _suspect_no_backward(self, update: Update, seen: Context) -> Iterable[Verdict]:
        is_idle = steps_idly(seen)
        if is_idle and not self.without_backward:
            self.without_backward = explaining.without_backward(update)
            yield Provisional(self.without_backward, unless=lambda now: now.history.begun)
        elif is_idle is False and self.without_backward:
            yield Retraction(self.without_backward)


def _suspect(found: NoStep, seen: Context) -> Iterable[Verdict]:
    places = seen.places(found.leaves)
    if all(key in places and places[key].in_eval_mode for key in found.leaves):
        return
    step = found.call.step

    def is_disproved(now: Context) -> bool:
        history = now.history
        if found.optimizer in history.stepped_since(step):
            return True
        if history.ledger.last("read", found.leaves) > found.call.index:
            return True
        states = now.leaves()
        return any(
            states[key].has_moved and states[key].still_since > step
            for key in found.leaves & states.keys()
        )

    finding = explaining.of_no_step(found, places, seen.history)
    yield Provisional(finding, unless=is_disproved, awaits_turn=True)

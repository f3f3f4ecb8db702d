"""frozen-but-updated: an optimizer goes on moving a weight that you froze.

An optimizer does not look at requires_grad. It skips a weight only if its .grad is None. Freezing
leaves the old .grad in place, so momentum and weight decay keep changing the weight, even if .grad
is all zeros.

The mistake:

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, x in enumerate(torch.randn(12, 4, 2)):
        if step == 4:
            model[0].requires_grad_(False)
        optimizer.zero_grad(set_to_none=False)
        model(x).pow(2).mean().backward()
        optimizer.step()

The fix also drops the old gradients:

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step, x in enumerate(torch.randn(12, 4, 2)):
        if step == 4:
            model[0].requires_grad_(False)
            model[0].zero_grad(set_to_none=True)
        optimizer.zero_grad(set_to_none=False)
        model(x).pow(2).mean().backward()
        optimizer.step()

Not reported, because without momentum or decay, a gradient of zeros moves nothing:

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(12, 4, 2)):
        if step == 4:
            model[0].requires_grad_(False)
        optimizer.zero_grad(set_to_none=False)
        model(x).pow(2).mean().backward()
        optimizer.step()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.frozen_but_updated.deciding import ENOUGH_UPDATES, FrozenSteps
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.probed import FrozenStep

if TYPE_CHECKING:
    from gradsan.kinds.frozen_but_updated import explaining
else:
    explaining = LazyModule("gradsan.kinds.frozen_but_updated.explaining")


class FrozenButUpdated(Detector):
    kind = "frozen-but-updated"
    needs = (FrozenStep,)
    least_steps = ENOUGH_UPDATES + 1  # one step comes before the weight is frozen

    def __init__(self) -> None:
        self._steps = FrozenSteps()

    def on_event(self, event: FrozenStep, seen: Context) -> Iterable[Verdict]:
        drift = self._steps.note(event, seen.history)
        if drift:
            yield explaining.finding(drift, seen)
        elif self._steps.is_undecided:
            seen.trace_next()

"""nan-gradient: a NaN or an infinity reached the weights, or a GradScaler skips step after step.

The loss can be finite while its gradient is not. The slope of sqrt() is infinite at 0, and that of
acos() at 1. Hiding the bad elements with torch.where does not help: their gradient is still
computed and then multiplied by 0, and 0 * NaN is NaN.

The mistake:

    point = torch.zeros(2, requires_grad=True)
    point.pow(2).sum().sqrt().backward()

The fix keeps the op's input inside the range where its slope is finite:

    point = torch.zeros(2, requires_grad=True)
    (point.pow(2).sum() + 1e-12).sqrt().backward()

gradsan always tells you in which step the weights stopped being finite, and names the op if the
loss's graph proves which it was. With --nan it checks every op and every gradient, as this example
needs. That is slower, and it stops at the first NaN, since all later steps inherit it.

A program that goes back to finite weights, as a search for a learning rate does, is not reported. A
GradScaler finds its scale by overflowing and skipping some steps. That is reported only if it goes
on until the scale is next to nothing.

Not reported, because clamp() stops the infinity before it reaches the weight:

    point = -torch.ones(2, requires_grad=True)
    point.clamp(min=0).sqrt().sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.kinds.nan_gradient.deciding import Symptoms
from gradsan.model.events import Audit, NonFinite, NonFiniteLoss
from gradsan.model.failures import NonFiniteInput
from gradsan.model.finding import Finding

if TYPE_CHECKING:
    from gradsan.kinds.nan_gradient import explaining
else:
    explaining = LazyModule("gradsan.kinds.nan_gradient.explaining")


class NanGradient(Detector):
    kind = "nan-gradient"
    needs = (NonFinite, NonFiniteInput, NonFiniteLoss, Audit)

    def __init__(self) -> None:
        self._symptoms = Symptoms()
        self._bad_loss_finding: Finding | None = None
        """Written while the graph is at hand, in case the weights turn out to be harmed."""

    def on_event(
        self, event: NonFinite | NonFiniteLoss | Audit, seen: Context
    ) -> Iterable[Verdict]:
        if isinstance(event, NonFinite):
            self._symptoms.is_explained = True
            yield explaining.at_op(event, seen)
        elif isinstance(event, Audit):
            yield from self._on_audit(event, seen)
        elif self._symptoms.note_bad_loss(event, seen.leaves()):
            self._bad_loss_finding = explaining.at_op(event.maker, seen) if event.maker else None

    def on_error(self, failure: NonFiniteInput, seen: Context) -> Iterable[Verdict]:
        return [explaining.refused(failure)]

    def _on_audit(self, audit: Audit, seen: Context) -> Iterable[Verdict]:
        symptom = self._symptoms.find(audit, seen.leaves(), seen.history, seen.causes())
        if symptom is None:
            return
        cause = self._bad_loss_finding if symptom.bad_loss else None
        finding = explaining.of_symptom(symptom, cause, seen)
        yield Provisional(
            finding, likely=True, unless=lambda now: self._symptoms.is_over(symptom, now.leaves())
        )

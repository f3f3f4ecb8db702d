"""cut-term: a term of the loss, or all of it, was cut off from the parameters, and backward() ran anyway.

item(), float(), NumPy, torch.tensor() and .data keep a value's numbers and drop its graph. Added to
a loss, such a value shows in the printed number and trains nothing. requires_grad=True on it does
not bring the graph back: it only stops PyTorch from raising an error.

The mistake:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        penalty = layer.weight.abs().sum()
        (layer(x).pow(2).mean() + 0.1 * penalty.item()).backward()
        optimizer.step()

The fix keeps the term a tensor until backward() has run:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        penalty = layer.weight.abs().sum()
        (layer(x).pow(2).mean() + 0.1 * penalty).backward()
        optimizer.step()

gradsan assumes that you use detach() and no_grad on purpose. It reports them only if their result
is just added to the loss, where it can have no effect.

Not reported, because the number only scales a loss that still has its graph:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        error = layer(x).pow(2).mean()
        (error / error.item()).backward()
        optimizer.step()
"""  # noqa: E501 (the headline has to stay on one line)

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.cut_term import deciding, numbers
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Call, Constant, Update
from gradsan.model.site import Stack

if TYPE_CHECKING:
    from gradsan.kinds.cut_term import explaining
    from gradsan.model.picture import Picture
else:
    explaining = LazyModule("gradsan.kinds.cut_term.explaining")


class CutTerm(Detector):
    kind = "cut-term"
    needs = (Constant, Update)
    least_steps = numbers.ENOUGH_STEPS

    def __init__(self) -> None:
        self._terms = deciding.CutTerms()
        self._pictures: dict[Stack, Picture] = {}
        """By the line of each cut. They are drawn at once: the graph is gone by the next update."""

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if call.nested or not call.accumulates:
            return
        for term in self._terms.collect(call, seen):
            if term.cut.stack not in self._pictures:
                self._pictures[term.cut.stack] = explaining.picture(term, seen)
        if not seen.history.optimizers:
            for term, lost in self._terms.cut_off_from(call.leaves or (), seen.history):
                yield explaining.finding(term, lost, self._pictures[term.cut.stack], seen)

    def on_event(self, event: object, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, Update):
            for term, lost in self._terms.missed_by(event, seen):
                yield explaining.finding(term, lost, self._pictures[term.cut.stack], seen)

"""zero-gradient: every way from the loss to a parameter crosses an op whose derivative is zero.

round(), floor(), sign() and comparisons are flat between their jumps, and a softmax over one
element is always 1. backward() runs without an error, and all that comes before such an op stays as
it is.

The mistake:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        (layer(x).round() - 3).pow(2).mean().backward()
        optimizer.step()

In the fix, `y + (y.round() - y).detach()` has the rounded value, but the gradient of y:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        y = layer(x)
        (y + (y.round() - y).detach() - 3).pow(2).mean().backward()
        optimizer.step()

A smooth function also works, such as tanh() in place of sign(). gradsan does not report a gradient
that only happens to be zero, as behind a dead ReLU. `gradsan grads` shows those.

Not reported, because gradient has another way to the layer:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        y = layer(x)
        (y.sign() * y).mean().backward()
        optimizer.step()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.kinds.zero_gradient import deciding
from gradsan.model.events import Call, Cut

if TYPE_CHECKING:
    from gradsan.kinds.zero_gradient import explaining
else:
    explaining = LazyModule("gradsan.kinds.zero_gradient.explaining")


class ZeroGradient(Detector):
    kind = "zero-gradient"
    needs = (Cut,)
    least_steps = deciding.ENOUGH_STEPS

    def __init__(self) -> None:
        self._flat_ops = deciding.FlatOps()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        for flat in self._flat_ops.find(call, seen):
            finding = explaining.finding(flat, seen)
            yield Provisional(finding, unless=flat.is_disproved, awaits_turn=flat.awaits_turn)

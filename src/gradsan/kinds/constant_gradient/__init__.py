"""constant-gradient: the loss contains a gradient that was taken without create_graph=True.

Some losses contain a gradient. A gradient penalty, for example, adds the size of one to the loss.
torch.autograd.grad() and .grad give plain numbers unless create_graph=True is passed. A penalty
built from them shows in the printed loss, but to backward() it is a constant. retain_graph=True
does not change that.

The mistake:

    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(8, 2, requires_grad=True)
    score = net(x).sum()
    (slope,) = torch.autograd.grad(score, x, retain_graph=True)
    (score + slope.pow(2).sum()).backward()

The fix gives the gradient a graph of its own:

    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(8, 2, requires_grad=True)
    score = net(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (score + slope.pow(2).sum()).backward()

The inner loop of meta-learning can have the same fault. It is reported if an optimizer's weights
act on the outer loss only through such a gradient, and so get none at all. A gradient that is taken
once, as the target of many steps, is not reported.

Not reported, because the gradient only makes new data, as in adversarial training:

    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    x = torch.randn(8, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(net(x).sum(), x)
    (net(x).sum() + net(x + 0.1 * slope).sum()).backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.constant_gradient import deciding
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.model.events import Call, Cut

if TYPE_CHECKING:
    from gradsan.kinds.constant_gradient import explaining
else:
    explaining = LazyModule("gradsan.kinds.constant_gradient.explaining")


class ConstantGradient(Detector):
    kind = "constant-gradient"
    needs = (Cut,)

    def __init__(self) -> None:
        self._gradients = deciding.GradientUses()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        for use in self._gradients.faulty_in(call, seen):
            finding = explaining.finding(use, seen)
            yield Provisional(
                finding,
                likely=not use.starved,
                unless=use.is_disproved,
                awaits_turn=bool(use.starved),
            )

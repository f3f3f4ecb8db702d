"""computed-once: one value, made once, is used by many steps.

A value that is computed ahead of a loop, or cached, has one graph. The first backward() frees it,
and the next one needs it again.

The mistake:

    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    penalty = weight.pow(2).sum()
    for x in torch.randn(5, 3):
        (weight @ x + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()

If the value should help to train the weights that it comes from, as this penalty should, compute
it in every step. detach() would silence the error and switch the penalty off:

    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for x in torch.randn(5, 3):
        penalty = weight.pow(2).sum()
        (weight @ x + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()

If the value is data or a target (features of a fixed network, the output of an earlier training),
detach it. retain_graph=True is wrong either way: the value would never follow the weights.

Not reported, because the value has no graph:

    weight = nn.Parameter(torch.ones(3))
    with torch.no_grad():
        target = weight * 2
    for x in torch.randn(5, 3):
        (weight * x - target).pow(2).sum().backward()
"""

from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.common.second_backward import SecondBackward
from gradsan.model.finding import Finding

if TYPE_CHECKING:
    from gradsan.kinds.common.reuse.explaining import NamedReuse
    from gradsan.kinds.computed_once import explaining
else:
    explaining = LazyModule("gradsan.kinds.computed_once.explaining")


class ComputedOnce(SecondBackward):
    kind = "computed-once"

    def finding(self, reuse: "NamedReuse") -> Finding:
        return explaining.finding(reuse)

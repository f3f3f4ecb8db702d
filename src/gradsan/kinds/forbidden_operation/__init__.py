"""forbidden-operation: autograd refused an operation outside a backward pass.

A tensor that is part of a graph cannot do everything that a plain one can. PyTorch's traceback
shows the line that failed. The finding adds which variable it is, and the earlier line that led to
this.

The mistake:

    weight = torch.ones(2, requires_grad=True)
    weight.pow(2).sum().backward()
    weight -= 0.1 * weight.grad

The fix tells autograd that the update is no part of the model:

    weight = torch.ones(2, requires_grad=True)
    weight.pow(2).sum().backward()
    with torch.no_grad():
        weight -= 0.1 * weight.grad

Other refusals have other fixes:

- Call detach() before numpy(), deepcopy() or sending a tensor to another process.
- Do not write into the parts that chunk(), split() and unbind() give. Make new tensors instead.
- Call clone() on a tensor that was made under inference_mode, before you train with it.
- Call backward() on a single number, such as the mean of your losses.
- Give an optimizer the tensors that you made, and not tensors computed from them.

Not reported, because the program expects the error and goes on:

    weight = torch.ones(2, requires_grad=True)
    try:
        weight.add_(1)
    except RuntimeError:
        weight = weight + 1
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Cut
from gradsan.model.failures import Refused

if TYPE_CHECKING:
    from gradsan.kinds.forbidden_operation import explaining
else:
    explaining = LazyModule("gradsan.kinds.forbidden_operation.explaining")


class ForbiddenOperation(Detector):
    kind = "forbidden-operation"
    needs = (Refused, Cut)

    def on_error(self, failure: Refused, seen: Context) -> Iterable[Verdict]:
        return [explaining.finding(failure)]

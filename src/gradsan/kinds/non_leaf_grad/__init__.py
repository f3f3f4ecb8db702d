"""non-leaf-grad: the program reads .grad of a tensor that is not a leaf, and gets None.

backward() fills .grad only for leaves: tensors that require grad and that no op has made. Any op
on a leaf, even .double(), .to(device), indexing or `* 0.01`, gives a tensor that is not one.

The mistake:

    weight = torch.randn(3, requires_grad=True) * 0.01
    weight.pow(2).sum().backward()
    print(weight.grad)

If the tensor is to be trained, the fix makes it a leaf, by turning requires_grad on last:

    weight = (torch.randn(3) * 0.01).requires_grad_()
    weight.pow(2).sum().backward()
    print(weight.grad)

Not reported, because retain_grad() asks for the gradient of a value in the middle:

    hidden = nn.Linear(2, 3)(torch.randn(2))
    hidden.retain_grad()
    hidden.pow(2).sum().backward()
    print(hidden.grad)
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Cut
from gradsan.model.leaves import NonLeafGradRead

if TYPE_CHECKING:
    from gradsan.kinds.non_leaf_grad import deciding, explaining
else:
    deciding = LazyModule("gradsan.kinds.non_leaf_grad.deciding")
    explaining = LazyModule("gradsan.kinds.non_leaf_grad.explaining")


class NonLeafGrad(Detector):
    kind = "non-leaf-grad"
    needs = (NonLeafGradRead, Cut)

    def on_event(self, event: NonLeafGradRead | Cut, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, NonLeafGradRead):
            yield explaining.finding(event.site, event.graph, deciding.purpose(event.graph))

"""carried-state: a value goes from one step into a later one with its used-up graph.

A tensor remembers how it was computed. backward() follows that history and frees what it saved
on the way. If the next step builds on such a tensor (a hidden state, a running mean, an entry of
a buffer), its backward() follows the history into the step before, and finds it freed.

The mistake:

    cell, state = nn.RNNCell(2, 4), torch.zeros(1, 4)
    for x in torch.randn(5, 1, 2):
        state = cell(x, state)
        state.sum().backward()

The fix keeps the values and drops the history, so gradients stop at the start of each step:

    cell, state = nn.RNNCell(2, 4), torch.zeros(1, 4)
    for x in torch.randn(5, 1, 2):
        state = cell(x, state.detach())
        state.sum().backward()

If the steps have nothing to do with each other, start each from a fresh value instead. If the value
is a sum of losses, or a list that the loss is built from, empty it after each step. Detaching it
would stop the training. retain_graph=True makes each step walk all earlier ones, through weights
that have since changed.

Not reported, because one backward() uses the whole history:

    cell, state = nn.RNNCell(2, 4), torch.zeros(1, 4)
    for x in torch.randn(5, 1, 2):
        state = cell(x, state)
    state.sum().backward()
"""

from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.common.second_backward import SecondBackward
from gradsan.model.finding import Finding

if TYPE_CHECKING:
    from gradsan.kinds.carried_state import explaining
    from gradsan.kinds.common.reuse.explaining import NamedReuse
else:
    explaining = LazyModule("gradsan.kinds.carried_state.explaining")


class CarriedState(SecondBackward):
    kind = "carried-state"

    def finding(self, reuse: "NamedReuse") -> Finding:
        return explaining.finding(reuse)

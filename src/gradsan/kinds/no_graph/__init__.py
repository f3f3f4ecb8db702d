"""no-graph: the loss has no graph, or a tensor whose gradient is asked for is not in it.

A graph is recorded only while tensors go through torch ops that have a gradient. It is
cut by item(), numpy(), torch.tensor(), .data, detach(), argmax() and no_grad, among others.

The mistake:

    layer = nn.Linear(2, 1)
    errors = [layer(x).pow(2).item() for x in torch.randn(3, 2)]
    torch.tensor(errors).mean().backward()

The fix keeps tensors all the way from the weights to the loss:

    layer = nn.Linear(2, 1)
    errors = [layer(x).pow(2) for x in torch.randn(3, 2)]
    torch.stack(errors).mean().backward()

A cache that an evaluation fills under no_grad has no graph in the next training step: empty it.
requires_grad_() on the loss silences the error and trains nothing. For grad(output, input), the
input must be the very tensor that the output was computed from: a slice taken afterwards is not.

Not reported, because item() is only for display, and backward() runs on the tensor itself:

    layer = nn.Linear(2, 1)
    loss = layer(torch.randn(3, 2)).pow(2).mean()
    shown = loss.item()
    loss.backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Cut
from gradsan.model.failures import Detached, UnusedInput

if TYPE_CHECKING:
    from gradsan.kinds.no_graph import deciding, explaining
else:
    deciding = LazyModule("gradsan.kinds.no_graph.deciding")
    explaining = LazyModule("gradsan.kinds.no_graph.explaining")


class NoGraph(Detector):
    kind = "no-graph"
    needs = (Detached, UnusedInput, Cut)

    def on_error(self, failure: Detached | UnusedInput, seen: Context) -> Iterable[Verdict]:
        scene = seen.scene(named=False)
        if isinstance(failure, UnusedInput):
            return [explaining.unused_input(scene, failure)]
        trainable = {key for key, leaf in seen.leaves().items() if leaf.requires_grad}
        cause = deciding.cause(scene, failure, trainable)
        return [explaining.without_graph(scene, failure, cause)]

"""shared-graph: two backward() or grad() calls of one step go through the same part of a graph.

The first call frees everything it goes through, including the part that the second one needs.

The mistake:

    trunk, x = nn.Linear(2, 2), torch.randn(4, 2)
    features = trunk(x).tanh()
    features[:, 0].mean().backward()
    features[:, 1].mean().backward()

The fix depends on what each call is for. Where both train the shared part, add the losses:

    trunk, x = nn.Linear(2, 2), torch.randn(4, 2)
    features = trunk(x).tanh()
    (features[:, 0].mean() + features[:, 1].mean()).backward()

Other cases need another fix:

- If one loss should not train the shared part, detach it for that loss. A GAN's discriminator loss
  must not train the generator, for example.
- If two optimizers both hold the shared part, compute it again after the first one's step.
- If you need the gradients one at a time, pass retain_graph=True to the first call. To keep only
  the shared part in memory, use gradsan.backward(loss, keep=[features]) instead.
- If the first call is grad() and its result is part of the loss, pass create_graph=True to it.
- If you use checkpoint(..., use_reentrant=True), which calls backward() itself, pass False instead.

Not reported, because reshaping and adding save nothing that could be freed:

    weight = nn.Parameter(torch.ones(4))
    square = weight.reshape(2, 2) + 1
    square[0].sum().backward()
    square[1].sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.common.second_backward import SecondBackward
from gradsan.kinds.interface import Context, Verdict
from gradsan.kinds.shared_graph import deciding
from gradsan.model.events import Call, Cut, ZeroGrad
from gradsan.model.failures import FreedGraph
from gradsan.model.finding import Finding

if TYPE_CHECKING:
    from gradsan.kinds.common.reuse.explaining import NamedReuse
    from gradsan.kinds.shared_graph import explaining
else:
    explaining = LazyModule("gradsan.kinds.shared_graph.explaining")

_MOST_CALLS = 4


class SharedGraph(SecondBackward):
    kind = "shared-graph"
    needs = (FreedGraph, Cut, ZeroGrad)

    def __init__(self) -> None:
        self._saved: dict[int, deciding.Saved] = {}
        """What each call of the first step was about to free. Afterwards the sizes are gone."""

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if call.step > 1:
            self._saved.clear()
        elif call.was_walked and not call.retains and len(self._saved) < _MOST_CALLS:
            self._saved[call.index] = deciding.saved_by(seen.scene(named=False).graph)
        return ()

    def finding(self, reuse: "NamedReuse") -> Finding:
        return explaining.finding(reuse, self._saved.get(reuse.earlier.index, {}))

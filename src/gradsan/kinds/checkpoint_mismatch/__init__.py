"""checkpoint-mismatch: a checkpointed region recomputes something else, or drops its gradients.

torch.utils.checkpoint.checkpoint() has nothing to do with saving a model. It saves memory by
running a part of the forward pass, the region, again during backward(). That is right only if the
region does the same both times. Python's random numbers, a counter, a cache or a flag can make it
differ.

The mistake:

    from torch.utils.checkpoint import checkpoint
    layer, scales = nn.Linear(2, 2), iter(range(1, 99))
    def block(x):
        return (layer(x) * next(scales)).sin()
    checkpoint(block, torch.randn(4, 2), use_reentrant=False).sum().backward()

The fix decides outside the region, and passes the decision in:

    from torch.utils.checkpoint import checkpoint
    layer, scales = nn.Linear(2, 2), iter(range(1, 99))
    def block(x, scale):
        return (layer(x) * scale).sin()
    checkpoint(block, torch.randn(4, 2), next(scales), use_reentrant=False).sum().backward()

In the older mode, use_reentrant=True, a region's layers do not train if all the layers before them
are frozen. Pass use_reentrant=False.

Not reported, because checkpoint() gives PyTorch's own random numbers again:

    from torch.utils.checkpoint import checkpoint
    block = nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Tanh())
    checkpoint(block, torch.randn(4, 2), use_reentrant=False).sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.checkpoint_mismatch.deciding import DroppedGradients
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Call, Cut, Mismatch, Update
from gradsan.model.failures import RecomputeFailed

if TYPE_CHECKING:
    from gradsan.kinds.checkpoint_mismatch import explaining
else:
    explaining = LazyModule("gradsan.kinds.checkpoint_mismatch.explaining")


class CheckpointMismatch(Detector):
    kind = "checkpoint-mismatch"
    needs = (Mismatch, RecomputeFailed, Update, Cut)

    def __init__(self) -> None:
        self._dropped = DroppedGradients()

    def on_error(self, failure: RecomputeFailed, seen: Context) -> Iterable[Verdict]:
        return [explaining.failed(failure, seen.scene(named=False))]

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self._dropped.note_call(call)
        return ()

    def on_event(self, event: Mismatch | Update | Cut, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, Mismatch):
            yield explaining.differs(event)
        elif isinstance(event, Update):
            for cut, call, lost in self._dropped.confirmed_by(event, seen):
                yield explaining.drops(cut, call, lost, seen.places(lost))

"""modified-in-place: a tensor that the graph saved was overwritten before backward() needed it.

Many ops save an input or their result. PyTorch does not copy it, so a later write (`+=`, `x[i] =
...`, a method ending in `_`, inplace=True, optimizer.step()) spoils it. So does a write into a
slice or a detach() of it, since those share its memory. A write to a weight or a buffer through
.data or NumPy raises no error, and makes the gradient wrong all the same.

The mistake:

    layer = nn.Linear(2, 2)
    hidden = layer(torch.randn(3, 2)).sigmoid()
    hidden += 1
    hidden.sum().backward()

The fix makes a new tensor, and leaves the gradients as they were meant:

    layer = nn.Linear(2, 2)
    hidden = layer(torch.randn(3, 2)).sigmoid()
    hidden = hidden + 1
    hidden.sum().backward()

If optimizer.step() changed a weight between two backward() calls, make both calls first, or redo
the forward pass after step(). If the graph is one that retain_graph=True kept from an earlier step,
that is the cause: see carried-state and computed-once. Writing through .data hides the error and
gives wrong gradients.

Not reported, because a linear layer does not save its result:

    layer = nn.Linear(2, 2)
    hidden = layer(torch.randn(3, 2))
    hidden += 1
    hidden.sum().backward()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.events import Write
from gradsan.model.failures import Overwrite
from gradsan.model.probed import UnseenWrite

if TYPE_CHECKING:
    from gradsan.kinds.modified_in_place import deciding, explaining, unseen
else:
    deciding = LazyModule("gradsan.kinds.modified_in_place.deciding")
    explaining = LazyModule("gradsan.kinds.modified_in_place.explaining")
    unseen = LazyModule("gradsan.kinds.modified_in_place.unseen")


class ModifiedInPlace(Detector):
    kind = "modified-in-place"
    needs = (Overwrite, Write, UnseenWrite)

    def on_event(self, event: Write | UnseenWrite, seen: Context) -> Iterable[Verdict]:
        if not isinstance(event, UnseenWrite):
            return
        is_reported = any(cause.startswith(self.kind) for cause in seen.causes())
        if not is_reported:
            yield unseen.finding(event)

    def on_error(self, failure: Overwrite, seen: Context) -> Iterable[Verdict]:
        if failure.saver is None or failure.save is None:
            return [explaining.unlocated(seen.scene())]
        modified = deciding.ModifiedSave(seen.scene(), failure, failure.saver, failure.save)
        return [explaining.finding(modified)]

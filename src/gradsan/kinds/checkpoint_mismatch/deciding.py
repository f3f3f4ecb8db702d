"""Which reentrant checkpoints leave their weights without gradients."""

from collections.abc import Iterator

from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Cut, Update
from gradsan.model.site import Stack


class DroppedGradients:
    def __init__(self) -> None:
        self._suspected: dict[Stack, tuple[Cut, Call]] = {}
        self._reported: set[Stack] = set()

    def note_call(self, call: Call) -> None:
        # The result of a region that has a graph carries no cut into the loss.
        for cut in call.cuts:
            is_checkpoint = cut.switch and cut.switch.library == "torch.utils.checkpoint"
            if is_checkpoint and cut.stack not in self._reported:
                self._suspected[cut.stack] = cut, call

    def confirmed_by(self, update: Update, seen: Context) -> Iterator[tuple[Cut, Call, set[int]]]:
        """Each region with weights that have no .grad at this step, and those weights."""
        for stack, (cut, call) in list(self._suspected.items()):
            gradients = seen.gradients()
            stepped = set()
            for leaf in cut.leaves & gradients.keys():
                if update.optimizer in gradients[leaf].optimizers:
                    stepped.add(leaf)
            if not stepped:
                continue
            lost = {leaf for leaf in stepped if gradients[leaf].stamp is None}
            if lost:
                self._reported.add(stack)
                seen.history.explained |= cut.leaves
                yield cut, call, lost
            del self._suspected[stack]

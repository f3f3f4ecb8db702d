"""Which reentrant checkpoints leave their weights without gradients."""

from collections.abc import Iterator

from gradsan.kinds.interface import Context
from gradsan.model.events import Call, Cut, Update
from gradsan.model.site import Stack


class DroppedGradients:
    def __init__(self) -> None:
        self.suspected: dict[Stack, tuple[Cut, Call]] = {}
        self.reported: set[Stack] = set()

    def note_call(self, call: Call) -> None:
        # The result of a region that has a graph carries no cut into the loss.
        for cut in call.cuts:
            if (
                cut.switch
                and cut.switch.library == "torch.utils.checkpoint"
                and cut.stack not in self.reported
            ):
                self.suspected[cut.stack] = cut, call

    def confirmed_by(self, update: Update, seen: Context) -> Iterator[tuple[Cut, Call, set[int]]]:
        """Each region with weights that the optimizer has just stepped without a gradient, and those weights."""
        for stack, (cut, call) in list(self.suspected.items()):
            gradients = seen.gradients()
            own = {
                key
                for key in cut.leaves & gradients.keys()
                if update.optimizer in gradients[key].optimizers
            }
            if lost := {key for key in own if gradients[key].stamp is None}:
                self.reported.add(stack)
                seen.history.explained |= cut.leaves
                yield cut, call, lost
            if own:
                del self.suspected[stack]

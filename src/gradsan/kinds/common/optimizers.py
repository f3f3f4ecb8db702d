"""Questions about one optimizer."""

from gradsan.kinds.interface import Context
from gradsan.model.events import Update
from gradsan.model.history import History


def leaves_of(optimizer: int, seen: Context) -> set[int]:
    """Empty if several threads train, as `seen.gradients()` is."""
    gradients = seen.gradients().items()
    return {leaf for leaf, gradient in gradients if optimizer in gradient.optimizers}


def updates_of(optimizer: int, history: History) -> list[Update]:
    """Its steps, oldest first, as far back as they are remembered."""
    return [update for update in history.updates if update.optimizer == optimizer]

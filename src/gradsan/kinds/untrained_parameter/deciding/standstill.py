"""An optimizer takes step after step, and no weight moves. That is a fault, whatever its cause."""

from dataclasses import dataclass
from typing import Literal

from gradsan.model.events import Audit, Update
from gradsan.model.history import History
from gradsan.model.leaves import LeafState

_ENOUGH_UPDATES = 10
_ENOUGH_UPDATES_AT_END = 3
_LONG_RUN = 200
_KINDS_THAT_STOP_TRAINING = (
    "untrained-parameter",
    "step-order",
    "cut-term",
    "zero-gradient",
    "constant-gradient",
    "nan-gradient",
    "lost-update",
)
Reason = Literal["nothing to train", "no gradient", "no rate", "no change"]


@dataclass
class Standstill:
    reason: Reason
    update: Update
    """The last of the updates that changed nothing."""
    updates: int
    since: int
    held: set[int]
    """The leaves of the optimizers that step."""
    has_trained: bool


def is_explained(causes: set[str]) -> bool:
    return any(cause.startswith(_KINDS_THAT_STOP_TRAINING) for cause in causes)


def find(audit: Audit, leaves: dict[int, LeafState], history: History) -> Standstill | None:
    if audit.is_last and audit.last_move_step:
        return None  # the last audit cannot see what is trained without an optimizer
    enough = _ENOUGH_UPDATES_AT_END if audit.is_last else _ENOUGH_UPDATES
    since_last_move = [u for u in history.updates if audit.last_move_step <= u.step <= audit.step]
    stepping = {update.optimizer for update in since_last_move[-enough:]}
    if not stepping <= audit.optimizers:
        return None
    updates = [update for update in since_last_move if update.optimizer in stepping]
    if len({update.step for update in updates}) < enough:
        return None
    held = [leaf for leaf in leaves.values() if leaf.optimizers & stepping]
    trainable = [leaf for leaf in held if leaf.requires_grad]
    if any(leaf.moved is not False for leaf in trainable):
        return None

    reason: Reason
    if not trainable:
        reason = "nothing to train"
    elif _get_no_gradient(trainable, updates[0], history):
        reason = "no gradient"
    elif stepping <= audit.without_rate:
        reason = "no rate"
    else:
        reason = "no change"
    has_trained = any(leaf.has_moved for leaf in held)
    if has_trained and _may_have_finished(reason, audit):
        return None
    identities = {leaf.identity for leaf in held}
    return Standstill(reason, updates[-1], len(updates), updates[0].step, identities, has_trained)


def _may_have_finished(reason: Reason, audit: Audit) -> bool:
    """A model that has trained may have converged, or have come to the end of its schedule."""
    if reason == "no rate":
        stood_still_for_most_of_run = audit.step > max(_LONG_RUN, 4 * audit.last_move_step)
        return not stood_still_for_most_of_run
    return reason == "no change"


def _get_no_gradient(leaves: list[LeafState], first: Update, history: History) -> bool:
    if any(leaf.changed is None for leaf in leaves):
        return False  # sharded weights get their gradients by way of other tensors
    identities = [leaf.identity for leaf in leaves]
    # Both count, because with accumulation the calls that are walked may be followed by no step.
    last_filled = history.ledger.last("filled", identities)
    last_applied = history.ledger.last("applied", identities)
    return max(last_filled, last_applied) < first.before


def is_over(standstill: Standstill, leaves: dict[int, LeafState], history: History) -> bool:
    moved = set()
    for identity, leaf in leaves.items():
        if leaf.has_moved and leaf.still_since > standstill.update.step:
            moved.add(identity)
    if not moved:
        return False
    if moved & standstill.held or standstill.reason == "no rate":
        return True
    # A later model that learns does not make up for one that never did.
    return standstill.update.optimizer in history.stepped_since(history.step - 1)

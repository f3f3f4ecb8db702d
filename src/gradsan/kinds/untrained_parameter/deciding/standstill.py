"""An optimizer takes step after step, and no weight moves. That is a fault whether or not its cause is found."""

from dataclasses import dataclass
from typing import Literal

from gradsan.model.events import Audit, Update
from gradsan.model.history import History
from gradsan.model.leaves import LeafState

ENOUGH_UPDATES, ENOUGH_AT_END = 10, 3
_LONG_RUN = 200
_CAUSES = (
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
    """The last one."""
    updates: int
    since: int
    held: set[int]
    """The leaves of the optimizers that step."""
    has_trained: bool


def is_explained(causes: set[str]) -> bool:
    return any(cause.startswith(_CAUSES) for cause in causes)


def find(audit: Audit, leaves: dict[int, LeafState], history: History) -> Standstill | None:
    if (
        audit.is_last and audit.last_move_step
    ):  # the last audit cannot see what is trained without an optimizer
        return None
    enough = ENOUGH_AT_END if audit.is_last else ENOUGH_UPDATES
    updates = [
        update for update in history.updates if audit.last_move_step <= update.step <= audit.step
    ]
    stepping = {update.optimizer for update in updates[-enough:]}
    if not stepping <= audit.optimizers:
        return None
    updates = [update for update in updates if update.optimizer in stepping]
    held = [leaf for leaf in leaves.values() if leaf.optimizers & stepping]
    trainable = [leaf for leaf in held if leaf.requires_grad]
    if len({update.step for update in updates}) < enough or any(
        leaf.moved is not False for leaf in trainable
    ):
        return None
    has_trained = any(leaf.has_moved for leaf in held)
    if not trainable:
        reason: Reason = "nothing to train"
    elif _get_no_gradient(trainable, updates[0], history):
        reason = "no gradient"
    elif stepping <= audit.without_rate:
        reason = "no rate"
    else:
        reason = "no change"
    is_most_of_run = audit.step > max(_LONG_RUN, 4 * audit.last_move_step)
    if has_trained and (reason == "no change" or (reason == "no rate" and not is_most_of_run)):
        return None  # it may have converged, or have come to the end of its schedule
    identities = {leaf.identity for leaf in held}
    return Standstill(reason, updates[-1], len(updates), updates[0].step, identities, has_trained)


def _get_no_gradient(leaves: list[LeafState], first: Update, history: History) -> bool:
    """With accumulation, the calls that are walked may be followed by no step."""
    if any(
        leaf.changed is None for leaf in leaves
    ):  # sharded weights get their gradients by way of others
        return False
    identities = [leaf.identity for leaf in leaves]
    return (
        max(history.ledger.last("filled", identities), history.ledger.last("applied", identities))
        < first.before
    )


def is_over(standstill: Standstill, leaves: dict[int, LeafState], history: History) -> bool:
    """A later model that learns does not make up for one that never did, unless that had a rate of zero on purpose."""
    moved = {
        key
        for key, leaf in leaves.items()
        if leaf.has_moved and leaf.still_since > standstill.update.step
    }
    if not moved.isdisjoint(standstill.held):
        return True
    is_still_at_work = standstill.update.optimizer in history.stepped_since(history.step - 1)
    return bool(moved) and (is_still_at_work or standstill.reason == "no rate")

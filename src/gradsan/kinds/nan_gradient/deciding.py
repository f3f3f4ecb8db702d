"""Whether values that are not finite have done harm. A bad loss alone has not: the program may skip its update."""

from dataclasses import dataclass

from gradsan.model.events import Audit, Call, NonFiniteLoss
from gradsan.model.history import History
from gradsan.model.leaves import LeafState

_LONGEST_ACCUMULATION = 32
_MAKE_TRAINING_DIVERGE = ("step-order", "stale-graph", "wrong-backward")
"""Such a finding is the cause, and the NaN only follows from it."""


@dataclass
class Symptom:
    step: int
    """The first in which it is known to have been so."""
    bad_loss: Call | None
    """The call whose loss was not finite while the weights still were."""
    call: Call


@dataclass
class Spoiled(Symptom):
    leaves: set[int]
    last_sound_step: int


class Skipping(Symptom):
    """A GradScaler skips every update."""


class Outcomes:
    def __init__(self) -> None:
        self.is_explained = False
        self._bad_loss: Call | None = None
        self._spoiled: set[int] = set()
        self._skipping_since: int | None = None

    def note_bad_loss(self, event: NonFiniteLoss, leaves: dict[int, LeafState]) -> bool:
        """Gives whether it may be the cause of what a later audit finds."""
        if self.is_explained or not all(leaf.is_finite for leaf in leaves.values()):
            return False
        self._bad_loss = event.call
        return True

    def judge(
        self, audit: Audit, leaves: dict[int, LeafState], history: History, causes: set[str]
    ) -> Symptom | None:
        if any(cause.startswith(_MAKE_TRAINING_DIVERGE) for cause in causes):
            return None
        if self.is_explained or not history.calls:
            return None
        weights = [
            leaf
            for leaf in leaves.values()
            if leaf.is_parameter or leaf.optimizers or leaf.has_moved
        ]
        spoiled = {
            leaf.identity
            for leaf in weights
            if not leaf.is_finite and (leaf.has_moved or self._bad_loss)
        }
        is_new = bool(spoiled) and not self._spoiled
        self._spoiled = spoiled
        if is_new:
            return self._spoiling(audit, spoiled, history.calls[-1])
        if audit.scale_has_collapsed and not spoiled and self._skipping_since is None:
            self._skipping_since = audit.step
            return Skipping(
                self._bad_loss.step if self._bad_loss else audit.step,
                self._bad_loss,
                history.calls[-1],
            )
        return None

    def _spoiling(self, audit: Audit, leaves: set[int], call: Call) -> Spoiled:
        bad_loss = self._bad_loss
        if bad_loss is None or bad_loss.step < audit.last_sound_step - _LONGEST_ACCUMULATION:
            return Spoiled(audit.step, None, call, leaves, audit.last_sound_step)
        if (
            bad_loss.step > audit.last_sound_step
        ):  # the weights were spoiled first, and the loss only shows it
            return Spoiled(bad_loss.step, None, call, leaves, audit.last_sound_step)
        return Spoiled(bad_loss.step, bad_loss, call, leaves, audit.last_sound_step)

    def is_over(self, symptom: Symptom, leaves: dict[int, LeafState]) -> bool:
        if isinstance(symptom, Spoiled):
            known = [
                leaves[key]
                for key in symptom.leaves & leaves.keys()
                if leaves[key].since <= symptom.step
            ]
            return bool(known) and all(leaf.is_finite and leaf.moved is not None for leaf in known)
        since = self._skipping_since
        if since is None or any(
            leaf.has_moved and leaf.still_since > since for leaf in leaves.values()
        ):
            self._skipping_since = None
        return self._skipping_since is None

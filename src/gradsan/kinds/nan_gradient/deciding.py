"""Whether values that are not finite have done harm.

A bad loss alone has not, since the program may skip its update.
"""

from dataclasses import dataclass

from gradsan.model.events import Audit, Call, NonFiniteLoss
from gradsan.model.history import History
from gradsan.model.leaves import LeafState

_LONGEST_ACCUMULATION = 32
_KINDS_THAT_DIVERGE = ("step-order", "stale-graph", "wrong-backward")
"""Such a finding is the cause, and the NaN only follows from it."""


@dataclass
class Symptom:
    step: int
    """The first step in which the harm is known to have been done."""
    bad_loss: Call | None
    """The call whose loss was not finite while the weights still were."""
    call: Call
    """The last call before the harm was found."""


@dataclass
class NonFiniteWeights(Symptom):
    leaves: set[int]
    last_sound_step: int


class SkippedUpdates(Symptom):
    """A GradScaler skips every update."""


class Symptoms:
    def __init__(self) -> None:
        self.is_explained = False
        self._bad_loss: Call | None = None
        self._had_bad_weights = False
        self._skipping_since: int | None = None

    def note_bad_loss(self, event: NonFiniteLoss, leaves: dict[int, LeafState]) -> bool:
        """Gives whether the loss may be the cause of what a later audit finds."""
        if not all(leaf.is_finite for leaf in leaves.values()):
            return False
        self._bad_loss = event.call
        return True

    def find(
        self, audit: Audit, leaves: dict[int, LeafState], history: History, causes: set[str]
    ) -> Symptom | None:
        """The symptom that has appeared since the audit before, if there is one."""
        if self.is_explained:
            return None
        if any(cause.startswith(_KINDS_THAT_DIVERGE) for cause in causes):
            return None
        bad_weights = self._bad_weights(leaves)
        is_known = self._had_bad_weights
        self._had_bad_weights = bool(bad_weights)
        if bad_weights:
            if is_known:
                return None
            return self._with_cause(audit, bad_weights, history.calls[-1])
        if audit.scale_has_collapsed and self._skipping_since is None:
            self._skipping_since = audit.step
            step = self._bad_loss.step if self._bad_loss else audit.step
            return SkippedUpdates(step, self._bad_loss, history.calls[-1])
        return None

    def _bad_weights(self, leaves: dict[int, LeafState]) -> set[int]:
        """The weights that are not finite, if they have changed or a loss was not finite."""
        bad = set()
        for leaf in leaves.values():
            if leaf.is_finite:
                continue
            is_weight = leaf.is_parameter or leaf.optimizers
            if leaf.has_moved or (is_weight and self._bad_loss):
                bad.add(leaf.identity)
        return bad

    def _with_cause(self, audit: Audit, leaves: set[int], call: Call) -> NonFiniteWeights:
        symptom = NonFiniteWeights(audit.step, None, call, leaves, audit.last_sound_step)
        bad_loss = self._bad_loss
        if bad_loss is None or bad_loss.step < audit.last_sound_step - _LONGEST_ACCUMULATION:
            return symptom
        symptom.step = bad_loss.step
        # A later bad loss is not the cause: it only shows that the weights had gone bad.
        if bad_loss.step <= audit.last_sound_step:
            symptom.bad_loss = bad_loss
        return symptom

    def is_over(self, symptom: Symptom, leaves: dict[int, LeafState]) -> bool:
        if isinstance(symptom, NonFiniteWeights):
            return _have_recovered(symptom, leaves)
        since = self._skipping_since
        if since is None:
            return True
        if any(leaf.has_moved and leaf.still_since > since for leaf in leaves.values()):
            self._skipping_since = None
            return True
        return False


def _have_recovered(symptom: NonFiniteWeights, leaves: dict[int, LeafState]) -> bool:
    has_seen_any = False
    for identity in symptom.leaves & leaves.keys():
        leaf = leaves[identity]
        if leaf.since > symptom.step:
            continue
        if not leaf.is_finite or leaf.moved is None:
            return False
        has_seen_any = True
    return has_seen_any

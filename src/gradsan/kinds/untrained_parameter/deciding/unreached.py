"""Parameters of an optimizer that get no gradient. That is a fault only if they are seen to run."""

from dataclasses import dataclass

from gradsan.kinds.untrained_parameter.deciding.inventory import Fault, Group, Inventory
from gradsan.model.events import Cut, Dropped, Use
from gradsan.model.history import History
from gradsan.model.site import Stack


@dataclass
class CutInLoss:
    """The result of a cut went into the loss of a backward call, as a constant."""

    cut: Cut
    call: Stack
    feeds_a_layer: bool


def were_seen_to_run(leaves: set[int], history: History) -> bool:
    return bool(_cuts_of(leaves, history) or _uses_of(leaves, history))


def judge(group: Group, inventory: Inventory, cuts_in_losses: list[CutInLoss]) -> Fault | None:
    if group.place.in_eval_mode:
        return None
    leaves = group.identities
    candidates = [used for used in cuts_in_losses if used.cut.leaves & leaves]
    if candidates:
        return _cut_before_loss(group, inventory, candidates)
    if group.has_trained:  # it may still be run for a metric, after its phase of training is over
        return None
    cuts = _cuts_of(leaves, inventory.history)
    return _cut_into_numbers(group, inventory, cuts) or _dropped(group, inventory.history, cuts)


def _cut_before_loss(
    group: Group, inventory: Inventory, candidates: list[CutInLoss]
) -> Fault | None:
    optimizers = group.leaves[0].optimizers
    intended_loss = _call_before_step(inventory.history, optimizers)

    def rank(used: CutInLoss) -> tuple[bool, bool, int]:
        return used.call != intended_loss, not used.feeds_a_layer, used.cut.sequence

    likeliest = min(candidates, key=rank)
    trained = inventory.trained
    optimizer_works = any(inventory.leaves[leaf].optimizers & optimizers for leaf in trained)
    has_learned_something = optimizer_works or group.has_trained
    if has_learned_something and _may_be_intended(group, likeliest):
        return None
    return Fault(group, "cut off", likeliest.cut.stack, likeliest.cut)


def _cut_into_numbers(group: Group, inventory: Inventory, cuts: list[Cut]) -> Fault | None:
    """The group's result went into Python numbers or NumPy, where the trace cannot follow it."""
    if group.is_copy:
        return None
    for cut in reversed(cuts):
        if cut.escaped and cut.reason != "no-grad" and cut.leaves.isdisjoint(inventory.trained):
            return Fault(group, "cut off", cut.stack, cut, is_inferred=True)
    return None


def _dropped(group: Group, history: History, cuts: list[Cut]) -> Fault | None:
    """The result of the group's last use in a step was let go of, and not even cut."""
    last_uses = {use.before: use for use in _uses_of(group.identities, history)}
    steps_with_cuts = {cut.before for cut in cuts}
    for dropped in history.traced(Dropped):
        use = dropped.use
        if last_uses.get(use.before) is use and use.before not in steps_with_cuts:
            return Fault(group, "dropped", use.stack)
    return None


def _cuts_of(leaves: set[int], history: History) -> list[Cut]:
    return [cut for cut in history.traced(Cut) if not cut.leaves.isdisjoint(leaves)]


def _uses_of(leaves: set[int], history: History) -> list[Use]:
    return [use for use in history.traced(Use) if not use.leaves.isdisjoint(leaves)]


def _call_before_step(history: History, optimizers: frozenset[int]) -> Stack:
    """The backward call that came just before the last step of any of these optimizers."""
    updates = [update for update in history.updates if update.optimizer in optimizers]
    if updates:
        for call in reversed(history.calls):
            if call.index < updates[-1].before:
                return call.stack
    return ()


def _may_be_intended(group: Group, used: CutInLoss) -> bool:
    """An optimizer is often given a whole model, with its fixed backbone and its target network."""
    cut = used.cut
    if cut.switch and cut.switch.library == "torch.utils.checkpoint":
        return False
    may_be_a_target = group.is_copy or not used.feeds_a_layer
    # sample() and generate() switch grad mode off themselves.
    is_switched_by_callee = cut.switch is not None and cut.switch.stack == cut.stack
    if cut.reason in ("no-grad", "inference") and not is_switched_by_callee:
        return may_be_a_target or group.beside_trained or group.has_trained
    return may_be_a_target and cut.reason in ("detach", "discrete", "no-grad")

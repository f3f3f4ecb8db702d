"""Parameters of an optimizer that get no gradient. That is a fault only if they are seen to run."""

from dataclasses import dataclass

from gradsan.kinds.untrained_parameter.deciding.census import Census, Fault, Group
from gradsan.model.events import Cut, Dropped, Use
from gradsan.model.history import History
from gradsan.model.site import Stack


@dataclass
class Join:
    """What a cut left behind went into the loss of a call."""

    cut: Cut
    call: Stack
    feeds_a_layer: bool


def were_seen_to_run(leaves: set[int], history: History) -> bool:
    events = [*history.traced(Cut), *history.traced(Use)]
    return any(
        not event.leaves.isdisjoint(leaves) for event in events if isinstance(event, Cut | Use)
    )


def judge(group: Group, census: Census, joins: list[Join]) -> Fault | None:
    if group.place.in_eval_mode:
        return None
    history, leaves, optimizers = census.history, group.identities, group.leaves[0].optimizers
    if own := [join for join in joins if not join.cut.leaves.isdisjoint(leaves)]:
        loss = _call_before_step(history, optimizers)
        join = min(
            own, key=lambda join: (join.call != loss, not join.feeds_a_layer, join.cut.sequence)
        )
        trains_others = any(census.leaves[key].optimizers & optimizers for key in census.trained)
        if (trains_others or group.has_trained) and _may_be_meant(group, join):
            return None
        return Fault(group, "cut off", join.cut.stack, join.cut)
    if group.has_trained:  # it may still be run for a metric, after its phase of training is over
        return None
    taken = [cut for cut in history.traced(Cut) if not cut.leaves.isdisjoint(leaves)]
    escapes = [
        cut
        for cut in taken
        if cut.escaped and cut.reason != "no-grad" and cut.leaves.isdisjoint(census.trained)
    ]
    if escapes and not group.is_copy:
        return Fault(group, "cut off", escapes[-1].stack, escapes[-1], is_inferred=True)
    last_uses = {
        use.before: use for use in history.traced(Use) if not use.leaves.isdisjoint(leaves)
    }
    for dropped in history.traced(Dropped):
        use = dropped.use
        if last_uses.get(use.before) is use and not any(cut.before == use.before for cut in taken):
            return Fault(group, "dropped", use.stack)
    return None


def _call_before_step(history: History, optimizers: frozenset[int]) -> Stack:
    update = next(
        (update for update in reversed(history.updates) if update.optimizer in optimizers), None
    )
    return next(
        (call.stack for call in reversed(history.calls) if update and call.index < update.before),
        (),
    )


def _may_be_meant(group: Group, join: Join) -> bool:
    """An optimizer is often given a whole model, with its fixed backbone and its target network."""
    cut = join.cut
    library = cut.switch.library if cut.switch else None
    if library == "torch.utils.checkpoint":
        return False
    is_part_of_a_call = (
        cut.switch is not None and cut.switch.stack == cut.stack
    )  # as in sample() and generate()
    if cut.reason in ("no-grad", "inference") and not is_part_of_a_call:
        return group.beside_trained or group.has_trained or group.is_copy or not join.feeds_a_layer
    return cut.reason in ("detach", "discrete", "no-grad") and (
        group.is_copy or not join.feeds_a_layer
    )

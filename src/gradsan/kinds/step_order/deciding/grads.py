"""Tracks which backward calls have added to each .grad, and whether a step used that or not.

A stamp changes whenever a .grad is replaced or written to, so comparing stamps before and after a
call shows what it filled. That takes an unbroken row of walked calls, and a gap resets the tracker.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import repeat

from gradsan.kinds.interface import Context
from gradsan.model.events import Call, GradWrite, Update, ZeroGrad
from gradsan.model.leaves import Reply

BY_HAND = -1
"""Stands for the optimizer of leaves that have none."""
_MOST_CALLS = 256
_NO_OPTIMIZERS = frozenset[int]()
Stamps = dict[int, tuple[int, int] | None]


@dataclass(frozen=True, eq=False)
class GradContents:
    """What a .grad holds. Leaves with the same past share one, so most work is once per model."""

    calls: tuple[Call, ...] = ()
    """The backward calls that have added to it since it was cleared."""
    applied: Mapping[int, Update] = field(default_factory=dict)
    """The last step of each optimizer that has used some of it."""

    @property
    def is_used_up(self) -> bool:
        return any(not self.new_for(optimizer) for optimizer in self.applied)

    def new_for(self, optimizer: int) -> list[Call]:
        """The calls since this optimizer's last step."""
        since = self.applied[optimizer].before if optimizer in self.applied else 0
        return [call for call in self.calls if call.index >= since]

    def with_call(self, call: Call) -> "GradContents":
        return GradContents((*self.calls[-_MOST_CALLS:], call), self.applied)

    def with_update(self, update: Update) -> "GradContents":
        return GradContents(self.calls, {**self.applied, update.optimizer: update})


@dataclass
class DiscardedGradient:
    """A call's gradient that was cleared before its optimizer had used it."""

    call: Call
    cleared_by: ZeroGrad | None
    was_read: bool
    used_by_other_optimizer: bool


@dataclass
class Cycle:
    """One step of an optimizer, and what has happened to its gradients since its step before."""

    update: Update
    leaves: set[int]
    calls: list[Call]
    """The backward calls whose gradients the step followed."""
    discarded: list[DiscardedGradient] = field(default_factory=list)
    carried: set[int] = field(default_factory=set)
    """The leaves whose .grad seemed to still hold what an earlier step had used."""
    carried_is_nonzero: Reply | None = None
    """Confirms `carried` once it has a value. A write through .data clears a .grad unseen."""
    is_empty: bool = False
    """Every .grad was None or had been cleared."""
    is_complete: bool = False
    """All backward calls since the optimizer's step before were walked."""

    @property
    def is_scaled(self) -> bool:
        if any(call.is_scaled for call in self.calls):
            return True
        return any(gradient.call.is_scaled for gradient in self.discarded)


class GradTracker:
    def __init__(self) -> None:
        self.followed_by: dict[Call, list[Update]] = {}
        """For each backward call, the optimizer steps that have used its gradient."""
        self.discarded: defaultdict[int, list[DiscardedGradient]] = defaultdict(list)
        """For each optimizer, the gradients that it has lost since its last step."""

        # By leaf. The first three have the same keys: the leaves that are being tracked.
        self._contents: dict[int, GradContents] = {}
        self._stamps: Stamps = {}
        self._owners: dict[int, frozenset[int]] = {}
        self._cleared_by: dict[int, ZeroGrad] = {}

        self._used_is_nonzero: dict[int, Reply] = {}
        """For each optimizer, whether its last step's gradients were there at the next call."""
        self._calls_at_last_step: dict[int, int] = {}
        self._stamps_before_call: Stamps | None = None
        """Set while a backward call runs."""
        self._next_call = 0
        self._row_began = 0
        """The index of the first call after the last gap."""
        self._is_traced = False

    def call_begins(self, call: Call, seen: Context) -> None:
        fills_grads = call.accumulates and not call.nested
        fills_unseen = fills_grads and not call.was_walked
        is_gap = call.index != self._next_call or fills_unseen
        if is_gap or len(self.followed_by) > _MOST_CALLS:
            self._reset(call.index + 1)
        self._next_call = call.index + 1
        self._is_traced = call.traced
        if fills_grads and call.was_walked:
            self._stamps_before_call = seen.stamps()
            self._catch_up(self._stamps_before_call, seen, trusts_writes=False)
            self._probe_used_gradients(seen)

    def _probe_used_gradients(self, seen: Context) -> None:
        """Reads the values of gradients that look uncleared: `.data.zero_()` changes no stamp."""
        optimizers: set[int] = set()
        for contents in set(self._contents.values()):
            optimizers.update(contents.applied)
        for optimizer in optimizers - self._used_is_nonzero.keys():
            used = {leaf for leaf, held in self._contents.items() if optimizer in held.applied}
            self._used_is_nonzero[optimizer] = seen.has_gradient(used)

    def _reset(self, next_call: int) -> None:
        self.followed_by.clear()
        self._contents.clear()
        self._stamps.clear()
        self._owners.clear()
        self._cleared_by.clear()
        self._used_is_nonzero.clear()
        for gradients in self.discarded.values():
            del gradients[:-_MOST_CALLS]
        self._calls_at_last_step.clear()
        self._stamps_before_call = None
        self._row_began = next_call

    def call_ends(self, call: Call, seen: Context) -> set[int]:
        """Gives the optimizers whose leaves the call has filled."""
        before = self._stamps_before_call
        self._stamps_before_call = None
        if before is None:
            return set()
        stamps = seen.stamps().items()
        filled = {leaf: stamp for leaf, stamp in stamps if stamp and stamp != before.get(leaf)}
        self._stamps |= filled
        for leaf in self._cleared_by.keys() & filled.keys():
            del self._cleared_by[leaf]

        # map and zip keep the loops over all weights out of Python.
        old_contents = list(map(self._contents.get, filled))
        grown = {old: (old or GradContents()).with_call(call) for old in set(old_contents)}
        self._contents.update(zip(filled, map(grown.__getitem__, old_contents), strict=True))
        owners = list(map(seen.owners().get, filled, repeat(_NO_OPTIMIZERS)))
        self._owners.update(zip(filled, owners, strict=True))

        optimizers: set[int] = set()
        for owners_of_leaf in set(owners):
            optimizers.update(owners_of_leaf or [BY_HAND])
        return optimizers

    def written(self, event: ZeroGrad | GradWrite) -> None:
        if isinstance(event, ZeroGrad):
            self._cleared_by.update(dict.fromkeys(event.leaves, event))
            return
        # A program that writes to a cleared or used .grad manages that gradient itself.
        was_cleared = self._cleared_by.pop(event.leaf, None)
        contents = self._contents.get(event.leaf)
        if contents is None:
            return
        if was_cleared or contents.is_used_up:
            self._stop_tracking(event.leaf)

    def _stop_tracking(self, leaf: int) -> None:
        del self._contents[leaf], self._stamps[leaf], self._owners[leaf]

    def _catch_up(self, stamps: Stamps, seen: Context, *, trusts_writes: bool) -> None:
        """Notes which gradients were cleared or overwritten since they were last looked at.

        A write between a call and its step is trusted to be clipping or unscaling. One at another
        time may be anything, so the leaf is no longer tracked.
        """
        untracked = []
        cleared: dict[tuple[GradContents, frozenset[int]], int] = {}  # one leaf for all alike
        owners = seen.owners()
        for leaf, contents in self._contents.items():
            stamp = stamps.get(leaf)
            if leaf not in stamps:
                # A leaf that is updated by hand is out of sight in the calls that do not use it.
                if self._owners[leaf] or leaf in self._cleared_by or not contents.applied:
                    untracked.append(leaf)
            elif stamp is None or leaf in self._cleared_by:
                untracked.append(leaf)
                cleared.setdefault((contents, self._owners[leaf]), leaf)
            elif stamp == self._stamps[leaf] or trusts_writes or self._was_clipped(contents):
                self._stamps[leaf] = stamp
                self._owners[leaf] = owners.get(leaf, _NO_OPTIMIZERS)
            else:
                untracked.append(leaf)
        for leaf in untracked:
            self._stop_tracking(leaf)
        for (contents, optimizers), leaf in cleared.items():
            for optimizer in optimizers:
                self._note_discarded(leaf, contents, optimizer, seen)

    def _was_clipped(self, contents: GradContents) -> bool:
        """Whether a write to a gradient must have come before its update by hand.

        No stamp is taken at such an update, but the trace would have shown a write after it.
        """
        return BY_HAND in contents.applied and self._is_traced

    def _note_discarded(
        self, leaf: int, contents: GradContents, optimizer: int, seen: Context
    ) -> None:
        discarded = self.discarded[optimizer]
        known = {gradient.call for gradient in discarded[-_MOST_CALLS:]}
        for call in contents.new_for(optimizer):
            if call in known:
                continue
            last_read = seen.history.ledger.last("read", call.leaves or (leaf,))
            gradient = DiscardedGradient(
                call,
                cleared_by=self._cleared_by.get(leaf),
                was_read=last_read > call.index,
                used_by_other_optimizer=call in self.followed_by,
            )
            discarded.append(gradient)

    def updated(self, update: Update, seen: Context) -> Cycle | None:
        """None if the call before the step was not seen, or if the step is inside a call."""
        optimizer = update.optimizer
        is_complete = self._calls_at_last_step.get(optimizer, 0) >= self._row_began
        self._calls_at_last_step[optimizer] = update.before
        steps_from_a_hook = self._stamps_before_call is not None
        if update.before != self._next_call or steps_from_a_hook:
            self.discarded[optimizer].clear()
            return None
        owners = seen.owners()
        stamps = {}
        for leaf, stamp in seen.stamps().items():
            if optimizer in owners.get(leaf, _NO_OPTIMIZERS):
                stamps[leaf] = stamp

        # The leaves of other optimizers are set aside, since this step says nothing about them.
        others = {leaf: self._contents.pop(leaf) for leaf in self._contents.keys() - stamps.keys()}
        self._catch_up(stamps, seen, trusts_writes=True)
        cycle = self._apply(update, set(stamps))
        self._contents |= others

        cycle.is_empty = self._are_all_cleared(stamps)
        cycle.is_complete = is_complete
        cycle.discarded = self.discarded.pop(optimizer, [])
        self._used_is_nonzero.pop(optimizer, None)
        return cycle

    def _are_all_cleared(self, stamps: Stamps) -> bool:
        for leaf, stamp in stamps.items():
            if stamp is not None and leaf not in self._cleared_by:
                return False
        return bool(stamps)

    def updated_by_hand(self, leaf: int, update: Update) -> Cycle | None:
        """Each leaf is updated on its own, so a cycle is given for at most one leaf of a step."""
        if leaf not in self._contents or self._owners[leaf] or leaf in self._cleared_by:
            return None
        cycle = self._apply(update, {leaf})
        if not cycle.carried and self._was_another_leaf_updated(leaf):
            return None
        self._used_is_nonzero.pop(BY_HAND, None)
        return cycle

    def _was_another_leaf_updated(self, leaf: int) -> bool:
        return any(held.applied and other != leaf for other, held in self._contents.items())

    def _apply(self, update: Update, leaves: set[int]) -> Cycle:
        """Marks the gradients of these leaves as used by the update."""
        optimizer = update.optimizer
        reply = self._used_is_nonzero.get(optimizer)
        may_be_uncleared = reply is not None and reply.value is not False
        sharing: defaultdict[GradContents, list[int]] = defaultdict(list)
        for leaf in filter(self._contents.__contains__, leaves):
            sharing[self._contents[leaf]].append(leaf)
        calls: set[Call] = set()
        carried: set[int] = set()
        for contents, sharers in sharing.items():
            new_calls = contents.new_for(optimizer)
            if new_calls and may_be_uncleared and optimizer in contents.applied:
                carried.update(sharers)
            calls.update(new_calls)
            self._contents |= dict.fromkeys(sharers, contents.with_update(update))
        for call in calls:
            self.followed_by.setdefault(call, []).append(update)
        in_order = sorted(calls, key=lambda call: call.index)
        return Cycle(update, leaves, in_order, carried=carried, carried_is_nonzero=reply)

"""Which calls have put something into each .grad, and what became of it. It takes an unbroken row of walked calls."""

from collections import defaultdict
from dataclasses import dataclass, field

from gradsan.kinds.interface import Context
from gradsan.model.events import Call, GradWrite, Update, ZeroGrad
from gradsan.model.leaves import Gradient, Reply

BY_HAND = -1
"""Stands for the optimizer of leaves that have none."""
_MOST_CALLS = 256


@dataclass
class Account:
    gradient: Gradient
    calls: list[Call] = field(default_factory=list)
    applied: dict[int, Update] = field(default_factory=dict)
    """The last step of each optimizer that has used some of it."""

    @property
    def owners(self) -> frozenset[int]:
        return self.gradient.optimizers or frozenset({BY_HAND})

    @property
    def is_used_up(self) -> bool:
        return any(not self.new_for(optimizer) for optimizer in self.applied)

    def new_for(self, optimizer: int) -> list[Call]:
        since = self.applied[optimizer].before if optimizer in self.applied else 0
        return [call for call in self.calls if call.index >= since]


@dataclass
class Wipe:
    """A call's gradient was cleared before its optimizer had used it."""

    call: Call
    by: ZeroGrad | None
    was_read: bool
    was_used: bool
    """By another optimizer."""


@dataclass
class Cycle:
    """What one step of an optimizer had to work with."""

    update: Update
    leaves: set[int]
    calls: list[Call]
    wipes: list[Wipe] = field(default_factory=list)
    carried: set[int] = field(default_factory=set)
    """The leaves whose .grad still held what an earlier step had used."""
    left_over: Reply | None = None
    """Whether it really did: a write through .data clears it unseen. While this has no value, `carried` is a guess."""
    is_empty: bool = False
    is_whole: bool = False
    """Whether all calls since its step before were looked at."""


class Accounts:
    def __init__(self) -> None:
        self.by_leaf: dict[int, Account] = {}
        self.users: dict[Call, list[Update]] = {}
        self.wipes: defaultdict[int, list[Wipe]] = defaultdict(list)
        """For each optimizer, since its last step."""
        self._zeroed: dict[int, ZeroGrad] = {}
        self._before: dict[int, Gradient] | None = None
        """Set while a call runs."""
        self._left_over: dict[int, Reply] = {}
        """For each optimizer, whether what it had used was still there. A write through .data changes no stamp."""
        self._next_call = self._row_began = 0
        self._is_traced = False
        self._last_updates: dict[int, int] = {}

    def call_begins(self, call: Call, seen: Context) -> None:
        counts = call.accumulates and not call.nested
        if (
            call.index != self._next_call
            or (counts and not call.was_walked)
            or len(self.users) > _MOST_CALLS
        ):
            self._forget(call.index + 1)
        self._next_call, self._is_traced = call.index + 1, call.traced
        if counts and call.was_walked:
            self._before = seen.gradients()
            self._settle(self._before, seen, trusts_writes=False)
            for number in {
                n for account in self.by_leaf.values() for n in account.applied
            } - self._left_over.keys():
                used = {key for key, account in self.by_leaf.items() if number in account.applied}
                self._left_over[number] = seen.has_gradient(used)

    def _forget(self, next_call: int) -> None:
        for table in (self.by_leaf, self.users, self._zeroed, self._left_over):
            table.clear()
        for wipes in self.wipes.values():
            del wipes[:-_MOST_CALLS]
        self._before, self._row_began = None, next_call

    def call_ends(self, call: Call, seen: Context) -> set[int]:
        """Gives the optimizers whose leaves it has filled."""
        before, self._before, filled = self._before, None, set[int]()
        for key, gradient in seen.gradients().items() if before is not None else ():
            if gradient.stamp is not None and before is not None and gradient != before.get(key):
                account = self.by_leaf.setdefault(key, Account(gradient))
                account.gradient, account.calls = gradient, [*account.calls[-_MOST_CALLS:], call]
                self._zeroed.pop(key, None)
                filled |= account.owners
        return filled

    def written(self, event: ZeroGrad | GradWrite) -> None:
        if isinstance(event, ZeroGrad):
            self._zeroed.update(dict.fromkeys(event.leaves, event))
        elif self._zeroed.pop(event.leaf, None) or (
            (account := self.by_leaf.get(event.leaf)) and account.is_used_up
        ):
            self.by_leaf.pop(event.leaf, None)  # the program keeps this gradient itself

    def _settle(self, now: dict[int, Gradient], seen: Context, *, trusts_writes: bool) -> None:
        """A write between a call and its step is clipping or unscaling. One at another time may be anything."""
        for key, account in list(self.by_leaf.items()):
            gradient = now.get(key)
            if gradient is None:
                if account.gradient.optimizers or key in self._zeroed or not account.applied:
                    del self.by_leaf[key]
            elif gradient.stamp is None or key in self._zeroed:
                del self.by_leaf[key]
                self._note_wipe(key, account, seen)
            elif gradient.stamp != account.gradient.stamp and not (
                trusts_writes or self._was_clipped(account)
            ):
                del self.by_leaf[key]
            else:
                account.gradient = gradient

    def _was_clipped(self, account: Account) -> bool:
        """An update by hand takes no stamp, but the trace would have shown a write that came after it."""
        return BY_HAND in account.applied and self._is_traced

    def _note_wipe(self, leaf: int, account: Account, seen: Context) -> None:
        for number in account.gradient.optimizers:
            known = {wipe.call for wipe in self.wipes[number][-_MOST_CALLS:]}
            for call in account.new_for(number):
                if call not in known:
                    was_read = seen.history.ledger.last("read", call.leaves or (leaf,)) > call.index
                    self.wipes[number].append(
                        Wipe(call, self._zeroed.get(leaf), was_read, call in self.users)
                    )

    def updated(self, update: Update, seen: Context) -> Cycle | None:
        number = update.optimizer
        is_whole = self._last_updates.get(number, 0) >= self._row_began
        self._last_updates[number] = update.before
        if (
            update.before != self._next_call or self._before is not None
        ):  # or it steps from a hook, inside the call
            self.wipes[number].clear()
            return None
        now = seen.gradients()
        own = {key: gradient for key, gradient in now.items() if number in gradient.optimizers}
        others = {key: self.by_leaf.pop(key) for key in self.by_leaf.keys() - own.keys()}
        self._settle(own, seen, trusts_writes=True)
        cycle = self._apply(update, set(own))
        self.by_leaf |= others
        cycle.is_empty = bool(own) and all(
            one.stamp is None or key in self._zeroed for key, one in own.items()
        )
        cycle.wipes, cycle.is_whole = self.wipes.pop(number, []), is_whole
        self._left_over.pop(number, None)
        return cycle

    def updated_by_hand(self, leaf: int, update: Update) -> Cycle | None:
        """Gives a cycle for the first such leaf of a step."""
        if (
            (account := self.by_leaf.get(leaf)) is None
            or account.gradient.optimizers
            or leaf in self._zeroed
        ):
            return None
        cycle, is_first = (
            self._apply(update, {leaf}),
            self._last_updates.get(BY_HAND) != update.before,
        )
        if is_first and (
            cycle.carried
            or not any(one.applied and key != leaf for key, one in self.by_leaf.items())
        ):
            self._last_updates[BY_HAND] = update.before
            self._left_over.pop(BY_HAND, None)
            return cycle
        return None

    def _apply(self, update: Update, leaves: set[int]) -> Cycle:
        number, calls, carried = update.optimizer, set[Call](), set[int]()
        reply = self._left_over.get(number)
        is_left_over = reply is not None and reply.value is not False
        for key in leaves & self.by_leaf.keys():
            account = self.by_leaf[key]
            new = account.new_for(number)
            carried.update([key] if new and is_left_over and number in account.applied else [])
            calls.update(new)
            account.applied[number] = update
        for call in calls:
            self.users.setdefault(call, []).append(update)
        return Cycle(
            update,
            leaves,
            sorted(calls, key=lambda call: call.index),
            carried=carried,
            left_over=reply,
        )

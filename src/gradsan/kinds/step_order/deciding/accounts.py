"""Which calls have put something into each .grad, and what became of it. It takes an unbroken row of walked calls."""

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
_NOBODY = frozenset[int]()
Stamps = dict[int, tuple[int, int] | None]


@dataclass(frozen=True, eq=False)
class Account:
    """Leaves to which the same has happened share one, so that most work is done once for a whole model."""

    calls: tuple[Call, ...] = ()
    applied: Mapping[int, Update] = field(default_factory=dict)
    """The last step of each optimizer that has used some of it."""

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
        self._stamps: Stamps = {}
        """This and the next are those of the leaves with accounts, as they were last seen."""
        self._owners: dict[int, frozenset[int]] = {}
        self.users: dict[Call, list[Update]] = {}
        self.wipes: defaultdict[int, list[Wipe]] = defaultdict(list)
        """For each optimizer, since its last step."""
        self._zeroed: dict[int, ZeroGrad] = {}
        self._before: Stamps | None = None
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
            self._before = seen.stamps()
            self._settle(self._before, seen, trusts_writes=False)
            accounts = set(self.by_leaf.values())
            for number in {
                n for account in accounts for n in account.applied
            } - self._left_over.keys():
                used = {key for key, account in self.by_leaf.items() if number in account.applied}
                self._left_over[number] = seen.has_gradient(used)

    def _forget(self, next_call: int) -> None:
        for table in (
            self.by_leaf,
            self._stamps,
            self._owners,
            self.users,
            self._zeroed,
            self._left_over,
        ):
            table.clear()
        for wipes in self.wipes.values():
            del wipes[:-_MOST_CALLS]
        self._before, self._row_began = None, next_call

    def call_ends(self, call: Call, seen: Context) -> set[int]:
        """Gives the optimizers whose leaves it has filled."""
        before, self._before = self._before, None
        if before is None:
            return set()
        filled = {
            key: stamp for key, stamp in seen.stamps().items() if stamp and stamp != before.get(key)
        }
        earlier = list(map(self.by_leaf.get, filled))
        grown = {account: _with_call(account or Account(), call) for account in set(earlier)}
        self.by_leaf.update(zip(filled, map(grown.__getitem__, earlier), strict=True))
        owners = list(map(seen.owners().get, filled, repeat(_NOBODY)))
        self._stamps |= filled
        self._owners.update(zip(filled, owners, strict=True))
        for key in self._zeroed.keys() & filled.keys():
            del self._zeroed[key]
        return {number for optimizers in set(owners) for number in optimizers or [BY_HAND]}

    def written(self, event: ZeroGrad | GradWrite) -> None:
        if isinstance(event, ZeroGrad):
            self._zeroed.update(dict.fromkeys(event.leaves, event))
        elif self._zeroed.pop(event.leaf, None) or (
            (account := self.by_leaf.get(event.leaf)) and account.is_used_up
        ):
            self._close(event.leaf)  # the program keeps this gradient itself

    def _close(self, leaf: int) -> None:
        if self.by_leaf.pop(leaf, None):
            del self._stamps[leaf], self._owners[leaf]

    def _settle(self, now: Stamps, seen: Context, *, trusts_writes: bool) -> None:
        """A write between a call and its step is clipping or unscaling. One at another time may be anything."""
        closed = []
        wiped: dict[tuple[Account, frozenset[int]], int] = {}
        owners = seen.owners()
        for key, account in self.by_leaf.items():
            stamp = now.get(key)
            if key not in now:
                if self._owners[key] or key in self._zeroed or not account.applied:
                    closed.append(key)
            elif stamp is None or key in self._zeroed:
                closed.append(key)
                wiped.setdefault((account, self._owners[key]), key)
            elif stamp != self._stamps[key] and not (trusts_writes or self._was_clipped(account)):
                closed.append(key)
            else:
                self._stamps[key] = stamp
                self._owners[key] = owners.get(key, _NOBODY)
        for key in closed:
            self._close(key)
        for (account, optimizers), key in wiped.items():
            self._note_wipe(key, account, optimizers, seen)

    def _was_clipped(self, account: Account) -> bool:
        """An update by hand takes no stamp, but the trace would have shown a write that came after it."""
        return BY_HAND in account.applied and self._is_traced

    def _note_wipe(
        self, leaf: int, account: Account, optimizers: frozenset[int], seen: Context
    ) -> None:
        for number in optimizers:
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
        owners = seen.owners()
        own = {
            key: stamp for key, stamp in seen.stamps().items() if number in owners.get(key, _NOBODY)
        }
        others = {key: self.by_leaf.pop(key) for key in self.by_leaf.keys() - own.keys()}
        self._settle(own, seen, trusts_writes=True)
        cycle = self._apply(update, set(own))
        self.by_leaf |= others
        cycle.is_empty = bool(own) and all(
            stamp is None or key in self._zeroed for key, stamp in own.items()
        )
        cycle.wipes, cycle.is_whole = self.wipes.pop(number, []), is_whole
        self._left_over.pop(number, None)
        return cycle

    def updated_by_hand(self, leaf: int, update: Update) -> Cycle | None:
        """Gives a cycle for the first such leaf of a step."""
        if leaf not in self.by_leaf or self._owners[leaf] or leaf in self._zeroed:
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
        sharing: defaultdict[Account, list[int]] = defaultdict(list)
        for key in filter(self.by_leaf.__contains__, leaves):
            sharing[self.by_leaf[key]].append(key)
        for account, keys in sharing.items():
            new = account.new_for(number)
            if new and is_left_over and number in account.applied:
                carried.update(keys)
            calls.update(new)
            self.by_leaf |= dict.fromkeys(
                keys, Account(account.calls, {**account.applied, number: update})
            )
        for call in calls:
            self.users.setdefault(call, []).append(update)
        return Cycle(
            update,
            leaves,
            sorted(calls, key=lambda call: call.index),
            carried=carried,
            left_over=reply,
        )


def _with_call(account: Account, call: Call) -> Account:
    return Account((*account.calls[-_MOST_CALLS:], call), account.applied)

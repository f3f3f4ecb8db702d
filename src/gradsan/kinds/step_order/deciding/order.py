"""Judges each step of an optimizer by what it had to work with, and notices one that does not step."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from gradsan.kinds.common import losses
from gradsan.kinds.interface import Context
from gradsan.kinds.step_order.deciding.accounts import BY_HAND, Accounts, Cycle, Wipe
from gradsan.model.events import Call, GradWrite, HandUpdate, Update, ZeroGrad
from gradsan.model.history import History
from gradsan.model.site import Stack, innermost

ENOUGH_UPDATES = 3
IDLE_STEPS, UNCLEARED_STEPS = 12, 48
STARVED_STEPS = 24
"""After sound steps, fewer empty ones in a row may be batches that are skipped on purpose."""
_STEPS_WITHOUT_BACKWARD = 8
_MOST_UNANSWERED = 64
_FIRST_EXTRA_STEPS, _STEPS_PER_EXTRA_STEP = 150, 50


@dataclass
class Misstep:
    problem: Literal[
        "never cleared", "empty", "too early", "empty of late", "thrown away", "foreign"
    ]
    cycle: Cycle
    wipes: list[Wipe] = field(default_factory=list)
    other_call: Call | None = None


@dataclass
class NoStep:
    """Calls fill the gradients of these leaves, and nothing updates them."""

    optimizer: int
    call: Call
    leaves: set[int]
    last_update: Update | None = None


@dataclass
class Tally:
    """What one optimizer's steps have had to work with."""

    updates: int = 0
    sound: int = 0
    empty: int = 0
    starved: int = 0
    """The last steps in a row that were empty, if this is the only optimizer. One of several may be held still."""
    carried: int = 0
    unanswered: deque[Cycle] = field(default_factory=lambda: deque(maxlen=_MOST_UNANSWERED))
    """The steps that may have followed old gradients, until a GPU has said whether those had been cleared."""
    clears_unseen: bool = False
    """Whether its latest such answer was that they had."""
    thrown_away: list[int] = field(default_factory=list)
    """Of the micro-batches of each step."""
    is_suspect: bool = False
    is_judged: bool = False
    fed_by: dict[Stack, Update] = field(default_factory=dict)
    """The calls that its steps have followed."""
    examined_at: int | None = None
    """The step from which it stood still when it was last examined for not stepping."""
    traced_for: int | None = None


class Order:
    def __init__(self) -> None:
        self.accounts = Accounts()
        self.tallies: defaultdict[int, Tally] = defaultdict(Tally)
        self.stepped_first: set[int] = set()
        """The optimizers that took a step before any backward call."""
        self.passes_through: dict[tuple[Stack, int, int], bool | None] = {}
        """Whether a call goes through the layers of one optimizer to reach those of another, once that is asked."""
        self.extra_steps: set[int] = set()

    def call_ends(self, call: Call, seen: Context) -> list[NoStep]:
        filled = self.accounts.call_ends(call, seen)
        for key, answer in self.passes_through.items():
            if answer is None and key[0] == call.stack:
                self.passes_through[key] = _passes_through(seen, *key[1:])
        self._ask_for_more([(number, self.tallies[number]) for number in filled], call.step, seen)
        if call.is_scaled:  # it is the GradScaler that decides whether to step
            return []
        found = [
            self._never_steps(number, call, seen)
            for number in filled - seen.history.stepping - {BY_HAND}
        ]
        found += [self._no_longer_steps(number, call, seen) for number in filled]
        return list(filter(None, found))

    def note(
        self, event: Update | ZeroGrad | GradWrite | HandUpdate, seen: Context
    ) -> Misstep | None:
        if isinstance(event, HandUpdate):
            update = Update(BY_HAND, event.before, seen.history.step, innermost(event.stack))
            cycle = self.accounts.updated_by_hand(event.leaf, update)
        elif isinstance(event, Update):
            if not event.before:
                self.stepped_first.add(event.optimizer)
            cycle = self.accounts.updated(event, seen)
        else:
            self.accounts.written(event)
            return None
        if cycle is None:
            return None
        tally = self.tallies[cycle.update.optimizer]
        if cycle.calls:
            tally.fed_by[cycle.calls[-1].stack] = cycle.update
        if tally.is_judged:
            return None
        misstep = self._judge(cycle, tally, seen.history)
        tally.is_judged = misstep is not None
        if tally.is_suspect:
            self._ask_for_more([(cycle.update.optimizer, tally)], cycle.update.step, seen)
        return misstep

    def late_missteps(self) -> list[Misstep]:
        """Those that show in the answers which a GPU has given since the last step."""
        found = []
        for tally in self.tallies.values():
            if not tally.is_judged and (misstep := _never_cleared(tally)):
                tally.is_judged = True
                found.append(misstep)
        return found

    def _ask_for_more(self, tallies: list[tuple[int, Tally]], step: int, seen: Context) -> None:
        """The order shows only in steps that are looked at one after another."""
        open_ = [(number, tally) for number, tally in tallies if not tally.is_judged]
        open_ = [
            (number, tally)
            for number, tally in open_
            if tally.updates or len(self.extra_steps) < UNCLEARED_STEPS
        ]
        is_suspect = any(
            tally.is_suspect or (self.accounts.wipes[n] and not tally.sound) for n, tally in open_
        )
        is_early = any(tally.updates < 2 and number != BY_HAND for number, tally in open_)
        if len(self.extra_steps) >= _FIRST_EXTRA_STEPS + step // _STEPS_PER_EXTRA_STEP:
            return
        if is_suspect:
            self.extra_steps.add(step)
            seen.trace_next()
        elif is_early:
            self.extra_steps.add(step)
            seen.walk_in(step + 1)

    def _judge(self, cycle: Cycle, tally: Tally, history: History) -> Misstep | None:
        number = cycle.update.optimizer
        wiped = [wipe for wipe in cycle.wipes if not wipe.was_used]
        thrown = _thrown_away(cycle, wiped, history)
        foreign, is_open = self._foreign(cycle)
        if cycle.carried:
            tally.unanswered.append(cycle)
        uncleared = _never_cleared(tally)
        _count(cycle, tally, wiped, thrown, history)
        tally.is_suspect |= is_open
        tally.sound += not (cycle.is_empty or tally.is_suspect)
        is_step_first = number in self.stepped_first
        if uncleared:
            return uncleared
        if (
            cycle.is_empty
            and wiped
            and tally.empty >= ENOUGH_UPDATES - is_step_first
            and not tally.sound
        ):
            return Misstep("too early" if is_step_first else "empty", cycle)
        if tally.starved >= STARVED_STEPS:
            return Misstep("empty of late", cycle)
        if thrown and len(tally.thrown_away) >= ENOUGH_UPDATES and len(set(tally.thrown_away)) == 1:
            return Misstep("thrown away", cycle, thrown)
        return Misstep("foreign", cycle, other_call=foreign) if foreign else None

    def _foreign(self, cycle: Cycle) -> tuple[Call | None, bool]:
        """A call whose gradient another optimizer has used, and which only came by; and whether that is still open.

        A trunk that two losses share is no such case: neither passes through a head that it does not train.
        """
        own, last, is_open = cycle.update.optimizer, cycle.calls[-1] if cycle.calls else None, False
        for call in cycle.calls:
            for other in self.accounts.users.get(call, ()):
                if (
                    last
                    and other.optimizer != own
                    and other.before <= last.index
                    and call.stack != last.stack
                ):
                    asked = (call.stack, own, other.optimizer), (last.stack, other.optimizer, own)
                    answers = [self.passes_through.setdefault(key, None) for key in asked]
                    if any(answers):
                        return call, False
                    is_open |= None in answers
        return None, is_open

    def _never_steps(self, number: int, call: Call, seen: Context) -> NoStep | None:
        history, tally = seen.history, self.tallies[number]
        steps = call.step - history.optimizers[number].step if number in history.optimizers else 0
        is_alone = not history.stepping and len(history.optimizers) == 1
        is_due = len(self.accounts.wipes[number]) >= ENOUGH_UPDATES - 1 and (
            is_alone or steps >= IDLE_STEPS
        )
        if tally.examined_at is not None or not (is_due or steps >= UNCLEARED_STEPS):
            return None
        tally.examined_at = 0
        states = seen.leaves()
        own = {
            key
            for key, leaf in states.items()
            if number in leaf.optimizers and key in (call.leaves or ())
        }
        if any(states[key].changed is not False for key in own) or history.ledger.last("read", own):
            return None  # it is only there to clear gradients that the program uses itself
        return None if _is_copy(own, history) else NoStep(number, call, own)

    def _no_longer_steps(self, number: int, call: Call, seen: Context) -> NoStep | None:
        """The very call that its steps used to follow goes on, and nothing at all learns."""
        history, tally = seen.history, self.tallies[number]
        last = tally.fed_by.get(call.stack)
        if last is None or call.step < last.step + UNCLEARED_STEPS:
            return None
        steps = [update.step for update in history.updates if update.optimizer == number] or [
            last.step
        ]
        longest_wait = max(
            (later - earlier for earlier, later in pairwise(steps)), default=steps[0]
        )
        if number != BY_HAND and call.step < steps[-1] + max(3 * longest_wait, UNCLEARED_STEPS):
            return None
        states = seen.leaves()
        moved_by = max((leaf.still_since for leaf in states.values() if leaf.has_moved), default=0)
        if (
            not moved_by
            or any(leaf.moved for leaf in states.values())
            or tally.examined_at == moved_by
        ):
            return None
        if (
            not call.traced and tally.traced_for != moved_by
        ):  # to see whether the program uses the gradients itself
            tally.traced_for = moved_by
            seen.trace_next()
            return None
        tally.examined_at = moved_by
        own = {key for key in call.leaves or () if key in states and states[key].has_moved}
        return (
            None
            if history.ledger.last("read", own) >= call.index
            else NoStep(number, call, own, last)
        )


def steps_idly(seen: Context) -> bool | None:
    """Before any backward call: whether steps leave the weights as they are. None if this step does not tell.

    A program may set the gradients itself, or train without any.
    """
    updates = seen.history.update_count
    if updates.bit_count() > 1:
        return None
    leaves = [leaf for leaf in seen.leaves().values() if leaf.requires_grad]
    if any(leaf.changed or leaf.has_gradient for leaf in leaves):
        return False
    is_known = bool(leaves) and all(
        leaf.changed is False and leaf.has_gradient is False for leaf in leaves
    )
    return True if is_known and updates >= _STEPS_WITHOUT_BACKWARD else None


def _never_cleared(tally: Tally) -> Misstep | None:
    """Counts the steps that followed old gradients, as far as the answers have arrived."""
    while tally.unanswered:
        reply = tally.unanswered[0].left_over
        if reply is None or reply.value is None:
            break
        cycle = tally.unanswered.popleft()
        tally.clears_unseen = not reply.value
        tally.carried += reply.value
        if tally.carried >= ENOUGH_UPDATES - 1:
            return Misstep("never cleared", cycle)
    return None


def _thrown_away(cycle: Cycle, wiped: list[Wipe], history: History) -> list[Wipe]:
    """The micro-batches whose gradients were cleared unused."""
    if cycle.calls and history.ledger.last("replaced", cycle.leaves) > cycle.calls[-1].index:
        return []  # the program has added them up elsewhere, as per-sample clipping does
    lines = {call.stack for call in cycle.calls}
    thrown = [
        wipe
        for wipe in wiped
        if wipe.call.stack in lines and wipe.call.traced and not wipe.was_read
    ]
    return [
        wipe for wipe in thrown if wipe.call not in cycle.calls
    ]  # else some layers are held still


def _count(
    cycle: Cycle, tally: Tally, wiped: list[Wipe], thrown: list[Wipe], history: History
) -> None:
    tally.updates += 1
    tally.empty += cycle.is_empty and bool(wiped)
    last_read = history.ledger.last("read", cycle.leaves)
    is_wasted = cycle.is_empty and any(last_read <= wipe.call.index for wipe in wiped)
    is_alone = len(history.stepped_since(cycle.update.step - STARVED_STEPS)) == 1
    tally.starved = tally.starved + 1 if is_wasted and is_alone else 0
    if cycle.is_whole and not cycle.is_empty:
        tally.thrown_away.append(len(thrown))
    tally.is_suspect = bool(cycle.carried) and not tally.clears_unseen
    tally.is_suspect |= bool(thrown) and all(tally.thrown_away)
    tally.is_suspect |= cycle.is_empty and not tally.sound and tally.updates <= 2 * ENOUGH_UPDATES
    tally.is_suspect |= bool(tally.sound and tally.starved)


def _is_copy(leaves: set[int], history: History) -> bool:
    """Beside a network that trains, a copied or loaded one may be a target or a teacher."""
    made = [history.parameters.get(key) for key in leaves]
    return bool(history.stepping) and all(one is not None and one.is_copy for one in made)


def _passes_through(seen: Context, later: int, earlier: int) -> bool:
    graph = seen.scene(named=False).graph
    first = losses.users(
        graph, lambda leaf: earlier in leaf.optimizers and later not in leaf.optimizers
    )
    second = losses.users(
        graph, lambda leaf: later in leaf.optimizers and earlier not in leaf.optimizers
    )
    return not (second - first).isdisjoint(graph.above(first)) and first.isdisjoint(
        graph.above(second - first)
    )

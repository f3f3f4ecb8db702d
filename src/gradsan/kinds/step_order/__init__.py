"""step-order: zero_grad(), backward() and step() are missing or out of order.

backward() adds to .grad, step() reads it, and only zero_grad() clears it. Nothing raises if one of them
is missing or misplaced. The weights then stay still, or follow old gradients.

The mistake:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        layer(x).pow(2).mean().backward()
        optimizer.zero_grad()
        optimizer.step()

The fix clears, then computes, then steps:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(5, 4, 2):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        optimizer.step()

These mistakes are reported too:

- A gradient is never cleared, or an optimizer never steps.
- Your only optimizer has worked, and then finds its gradients cleared for 24 steps in a row.
- You add up gradients over several batches, but call zero_grad() for each, so only the last one counts.
- With two networks, the loss of one also fills the .grad of the other, and you do not clear that before
  the other's own backward(). This is common in GANs.

Not reported, because several gradients are added up on purpose before each step:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for number, x in enumerate(torch.randn(20, 4, 2), 1):
        layer(x).pow(2).mean().backward()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradsan.kinds.common import losses, parameters
from gradsan.kinds.common.suspicions import Suspicion, Suspicions
from gradsan.kinds.interface import Context, Detector, Retraction, Verdict
from gradsan.kinds.step_order import wording
from gradsan.kinds.step_order.accounts import BY_HAND, Accounts, Cycle
from gradsan.model.events import Call, GradWrite, HandUpdate, Update, ZeroGrad
from gradsan.model.site import Stack, innermost

ENOUGH_UPDATES = 3
IDLE_STEPS, UNCLEARED_STEPS, CERTAIN_AFTER = 12, 48, 3000
STARVED_STEPS = 24
"""After sound steps, fewer empty ones in a row may be batches that are skipped on purpose."""
_MOST_EXTRA_STEPS = 150


@dataclass
class Tally:
    """What one optimizer's steps have had to work with."""

    updates: int = 0
    sound: int = 0
    empty: int = 0
    starved: int = 0
    """The last steps in a row that were empty, if this is the only optimizer. One of several may be held still."""
    carried: int = 0
    thrown_away: list[int] = field(default_factory=list)
    """Of the micro-batches of each step."""
    is_suspect: bool = False
    is_judged: bool = False


class StepOrder(Detector):
    kind, needs, least_steps = "step-order", (Update, ZeroGrad, GradWrite, HandUpdate), ENOUGH_UPDATES

    def __init__(self) -> None:
        self.accounts, self.suspicions = Accounts(), Suspicions()
        self.tallies: defaultdict[int, Tally] = defaultdict(Tally)
        self.stepped_first: set[int] = set()
        """The optimizers that took a step before any backward call."""
        self.passes_through: dict[tuple[Stack, int, int], bool | None] = {}
        """Whether a call goes through the layers of one optimizer to reach those of another, once that is asked."""
        self.idle: set[int] = set()
        """Those that have been examined for never stepping."""
        self.extra_steps: set[int] = set()

    def on_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self.accounts.call_begins(call, seen)
        return self.suspicions.review(call.step) if self.suspicions else ()

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        if call.nested or not call.accumulates:
            return
        filled = self.accounts.call_ends(call, seen)
        for key, answer in self.passes_through.items():
            if answer is None and key[0] == call.stack:
                self.passes_through[key] = _passes_through(seen, *key[1:])
        for number in filled - seen.history.stepping - {BY_HAND}:
            self._consider_idle(number, call, seen)
        self._ask_for_more([(number, self.tallies[number]) for number in filled], call.step, seen)
        yield from self.suspicions.review(call.step)

    def on_event(self, event: Update | ZeroGrad | GradWrite | HandUpdate, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, HandUpdate):
            update = Update(BY_HAND, event.before, seen.history.step, innermost(event.stack))
            cycle = self.accounts.updated_by_hand(event.leaf, update)
        elif isinstance(event, Update):
            self.stepped_first.update([event.optimizer] * (not event.before))
            cycle = self.accounts.updated(event, seen)
        else:
            self.accounts.written(event)
            return
        if cycle and not (tally := self.tallies[cycle.update.optimizer]).is_judged:
            yield from self._judge(cycle, tally, seen)

    def on_end(self, seen: Context) -> Iterable[Verdict]:
        if seen.ending == "cut short":  # an optimizer's turn may have been yet to come
            return [Retraction(one.finding) for one in self.suspicions]
        return self.suspicions.review(0)

    def _ask_for_more(self, tallies: list[tuple[int, Tally]], step: int, seen: Context) -> None:
        """The order shows only in steps that are looked at one after another."""
        open_ = [(number, tally) for number, tally in tallies if not tally.is_judged]
        open_ = [(number, tally) for number, tally in open_ if tally.updates or len(self.extra_steps) < UNCLEARED_STEPS]
        is_suspect = any(tally.is_suspect or (self.accounts.wipes[n] and not tally.sound) for n, tally in open_)
        is_early = any(tally.updates < 2 and number != BY_HAND for number, tally in open_)
        if (is_suspect or is_early) and len(self.extra_steps) < _MOST_EXTRA_STEPS:
            self.extra_steps.add(step)
            seen.trace_next() if is_suspect else seen.walk_in(step + 1)

    def _judge(self, cycle: Cycle, tally: Tally, seen: Context) -> Iterable[Verdict]:
        number, wiped = cycle.update.optimizer, [wipe for wipe in cycle.wipes if not wipe.was_used]
        lines = {call.stack for call in cycle.calls}
        thrown = [wipe for wipe in wiped if wipe.call.stack in lines and wipe.call.traced and not wipe.was_read]
        thrown = [wipe for wipe in thrown if wipe.call not in cycle.calls]  # else some layers are held still
        foreign, is_open = self._foreign(cycle)
        tally.updates += 1
        tally.carried += bool(cycle.carried)
        tally.empty += cycle.is_empty and bool(wiped)
        last_read = max((seen.history.last_reads.get(leaf, 0) for leaf in cycle.leaves), default=0)
        is_wasted = cycle.is_empty and any(last_read <= wipe.call.index for wipe in wiped)
        tally.starved = tally.starved + 1 if is_wasted and len(seen.history.stepping) == 1 else 0
        tally.thrown_away += [len(thrown)] * (cycle.is_whole and not cycle.is_empty)
        tally.is_suspect = bool(cycle.carried or (thrown and all(tally.thrown_away)) or is_open)
        tally.is_suspect |= cycle.is_empty and not tally.sound and tally.updates <= 2 * ENOUGH_UPDATES
        tally.is_suspect |= bool(tally.sound and tally.starved)
        tally.sound += not (cycle.is_empty or tally.is_suspect)
        enough = ENOUGH_UPDATES - (number in self.stepped_first)
        if cycle.carried and tally.carried >= ENOUGH_UPDATES - 1:
            finding = wording.never_cleared(cycle, parameters.layer_names(cycle.carried, seen.places(cycle.carried)))
        elif cycle.is_empty and wiped and tally.empty >= enough and not tally.sound:
            finding = wording.empty_step(cycle, is_step_early=number in self.stepped_first)
        elif tally.starved >= STARVED_STEPS:
            finding = wording.empty_step(cycle, is_step_early=False, is_late=True)
        elif thrown and len(tally.thrown_away) >= ENOUGH_UPDATES and len(set(tally.thrown_away)) == 1:
            finding = wording.thrown_away(cycle, thrown)
        elif foreign:
            finding = wording.foreign(cycle, foreign, parameters.layer_names(cycle.leaves, seen.places(cycle.leaves)))
        else:
            self._ask_for_more([(number, tally)] * tally.is_suspect, cycle.update.step, seen)
            return
        tally.is_judged = True
        yield finding

    def _foreign(self, cycle: Cycle) -> tuple[Call | None, bool]:
        """A call whose gradient another optimizer has used, and which only came by; and whether that is still open.

        A trunk that two losses share is no such case: neither passes through a head that it does not train.
        """
        own, last, is_open = cycle.update.optimizer, cycle.calls[-1] if cycle.calls else None, False
        for call in cycle.calls:
            for other in self.accounts.users.get(call, ()):
                if last and other.optimizer != own and other.before <= last.index and call.stack != last.stack:
                    asked = (call.stack, own, other.optimizer), (last.stack, other.optimizer, own)
                    answers = [self.passes_through.setdefault(key, None) for key in asked]
                    if any(answers):
                        return call, False
                    is_open |= None in answers
        return None, is_open

    def _consider_idle(self, number: int, call: Call, seen: Context) -> None:
        history, wipes = seen.history, self.accounts.wipes[number]
        steps = call.step - history.optimizers[number].step if number in history.optimizers else 0
        is_alone = not history.stepping and len(history.optimizers) == 1
        is_due = len(wipes) >= ENOUGH_UPDATES - 1 and (is_alone or steps >= IDLE_STEPS)
        if number in self.idle or not (is_due or steps >= UNCLEARED_STEPS):
            return
        self.idle.add(number)
        states = seen.leaves()
        own = {key for key, leaf in states.items() if number in leaf.optimizers and key in (call.leaves or ())}
        if any(states[key].changed is not False or key in history.last_reads for key in own) or _is_copy(own, seen):
            return  # it is only there to clear gradients that the program uses itself
        places = seen.places(own)
        if not all(parameters.in_eval_mode((places or {}).get(key)) for key in own):
            finding = wording.never_steps(history.optimizers[number].stack, call, parameters.layer_names(own, places))

            def is_disproved() -> bool:
                return number in history.stepping or not own.isdisjoint(history.last_reads)

            self.suspicions.append(Suspicion(finding, is_disproved, call.step + CERTAIN_AFTER))


def _is_copy(leaves: set[int], seen: Context) -> bool:
    """Beside a network that trains, a copied or loaded one may be a target or a teacher."""
    made = [seen.history.parameters.get(key) for key in leaves]
    return bool(seen.history.stepping) and all(one is not None and one.is_copy for one in made)


def _passes_through(seen: Context, later: int, earlier: int) -> bool:
    graph = seen.scene(named=False).graph
    first = losses.users(graph, lambda leaf: earlier in leaf.optimizers and later not in leaf.optimizers)
    second = losses.users(graph, lambda leaf: later in leaf.optimizers and earlier not in leaf.optimizers)
    return not (second - first).isdisjoint(graph.above(first)) and first.isdisjoint(graph.above(second - first))

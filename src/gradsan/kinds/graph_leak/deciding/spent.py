"""Counts the steps whose graphs are alive, and searches the heap once there are many."""

from collections.abc import Callable
from itertools import pairwise

from gradsan.kinds.graph_leak.deciding.awaited import AwaitedLines
from gradsan.kinds.graph_leak.deciding.piles import (
    CYCLE_STEPS,
    ENOUGH_ROUNDS,
    Leak,
    is_bounded,
    steps_of,
)
from gradsan.kinds.graph_leak.deciding.unused import UnusedGraphs
from gradsan.kinds.interface import Context
from gradsan.model.events import Call
from gradsan.model.graph import State
from gradsan.model.held import HeldGraphs, HoldingVariable
from gradsan.model.holder import Holder

STEPS_AT_EXIT = 20
_STEPS_TO_FIND_STORE = 16
STEPS_TO_REPORT = 48
_STEPS_WITHOUT_HOLDER = 256
"""Cycles that are yet to be collected are no leak, so graphs with no holder must be many."""
_ROUNDS_WITHOUT_GROWTH = 4
_STEPS_COUNTED_PER_CALL = 64


class Plateau:
    """The longest stretch of backward calls over which as many steps have stayed alive."""

    def __init__(self) -> None:
        self.longest = range(0)
        self._steps = 0
        self._since = 0
        self._next_count = 0

    def note(self, call: Call, seen: Context) -> None:
        if call.index < self._next_count:
            return
        steps = seen.live_steps()
        # Counting takes time in proportion to the leak, so a long one is counted less often.
        self._next_count = call.index + steps // _STEPS_COUNTED_PER_CALL
        if steps != self._steps or steps < ENOUGH_ROUNDS:
            self._steps = steps
            self._since = call.index
        self.longest = max(self.longest, range(self._since, call.index), key=len)


class SpentGraphs:
    def __init__(self, awaited: AwaitedLines, unused: UnusedGraphs) -> None:
        self._awaited = awaited
        self._unused = unused
        self._threshold = CYCLE_STEPS
        """Nothing is done until more steps than this are alive. It rises after each search."""
        self._reported: set[str] = set()
        self._plateau: Plateau | None = None

    def on_backward(self, call: Call, seen: Context) -> list[Leak]:
        if self._plateau:
            self._plateau.note(call, seen)
        steps = seen.live_steps(self._threshold)
        if steps <= self._threshold:
            return []
        if steps < _STEPS_TO_FIND_STORE:
            self._threshold = _STEPS_TO_FIND_STORE - 1
            if seen.has_custom_functions():
                return self._examine_unnamed(seen, CYCLE_STEPS - 1, live_steps=0)
            return []
        if steps < STEPS_TO_REPORT:
            self._threshold = STEPS_TO_REPORT - 1
            for variable in seen.holding_variables(thorough=False):
                if variable.size >= _STEPS_TO_FIND_STORE // 2:
                    variable.find_store()
            return []
        self._threshold = steps * (4 if self._reported else 2)
        variables = _variables_holding(ENOUGH_ROUNDS, seen)
        if variables:
            return self._examine(variables, seen)
        return self._examine_unnamed(seen, ENOUGH_ROUNDS, steps)

    @property
    def is_undecided(self) -> bool:
        """Whether graphs have begun to pile up. If main() held them, they are gone at the end."""
        return self._threshold >= _STEPS_TO_FIND_STORE and not self._reported

    def on_end(self, seen: Context) -> list[Leak]:
        """A small pile may be a window of recent steps, so it must have grown all along."""
        enough = STEPS_AT_EXIT - 1  # what follows the last call has no step
        last_step = seen.history.step
        if self._reported or last_step < STEPS_AT_EXIT or seen.live_steps() < enough:
            return []
        steady = []
        for variable, steps in _variables_holding(enough, seen):
            if _grew_steadily(variable.graphs(steps), last_step):
                steady.append((variable, steps))
        return self._examine(steady, seen)

    def _examine(self, variables: list[tuple[HoldingVariable, int]], seen: Context) -> list[Leak]:
        is_first_report = not self._reported
        leaks = []
        spent = []
        for variable, steps in variables:
            if variable.name in self._reported or is_bounded(variable.holders[0]):
                continue
            pile = variable.graphs(steps)
            if pile.unused:
                if not _has_been_differentiated(pile, seen):
                    leaks += self._unused.follow(variable, [pile], seen)
            elif not self._awaited.explain(pile):
                spent.append(pile)
                self._reported.add(variable.name)
        last_call = _last_filling_call(seen)
        for pile in spent:
            if last_call.creates and any(map(_is_a_gradient, pile.holders)):
                return [*leaks, Leak([pile], "gradient", last_call)]
        groups = _group_by_cause(spent)
        if is_first_report and spent and not groups:
            groups = [[spent[0]]]
        for group in groups:
            leaks.append(self._leak(group, last_call))
        return leaks

    def _leak(self, piles: list[HeldGraphs], last_call: Call) -> Leak:
        pile = piles[0]
        has_served = _has_served_a_loss(pile)  # if not, a retained graph may yet go into one
        if has_served and not pile.is_collection:
            return Leak(piles, call=last_call)
        line = pile.newest.stack
        is_a_window = self._window_test(pile)

        def is_disproved(seen: Context) -> bool:
            if is_a_window(seen):
                return True
            return not has_served and line in self._awaited.lines

        return Leak(piles, call=last_call, unless=is_disproved, likely=has_served)

    def _window_test(self, pile: HeldGraphs) -> Callable[[Context], bool]:
        """A test of whether the pile has since stopped growing, while its line went on running."""
        if self._plateau is None:
            self._plateau = Plateau()
        plateau = self._plateau
        plateau.longest = range(0)
        line = pile.newest.stack[:1]
        needed = _ROUNDS_WITHOUT_GROWTH * _calls_per_round(pile)

        def is_a_window(seen: Context) -> bool:
            if len(plateau.longest) < needed:
                return False
            runs = [index for stack, index in seen.history.last_made.items() if stack[:1] == line]
            return not runs or max(runs) >= plateau.longest.start + needed

        return is_a_window

    def _examine_unnamed(self, seen: Context, enough: int, live_steps: int) -> list[Leak]:
        """Looks at graphs that no variable leads to. With 0 `live_steps`, only those on a ctx."""
        for variable in seen.unnamed_holding_variables():
            if not live_steps and not variable.is_on_context():
                continue
            steps = variable.steps()
            if steps < enough:
                continue
            pile = variable.graphs(steps)
            if pile.on_context:
                self._reported.add(variable.name)
                return [Leak([pile], "context")]
            if self._awaited.explain(pile):
                continue
            may_have_holder = seen.search_gave_up()
            if pile.unused:
                if may_have_holder and not _has_been_differentiated(pile, seen):
                    return self._unused.follow(variable, [pile], seen)
            elif pile.has_hook or may_have_holder or live_steps >= _STEPS_WITHOUT_HOLDER:
                self._reported.add(variable.name)
                return [Leak([pile], "unknown", unless=self._window_test(pile))]
        return []


def _variables_holding(enough: int, seen: Context) -> list[tuple[HoldingVariable, int]]:
    """The variables that hold the graphs of enough steps, each with its number of steps."""
    variables = []
    for variable in seen.holding_variables(thorough=True):
        steps = variable.steps()
        if steps >= enough:
            variables.append((variable, steps))
    return variables


def _last_filling_call(seen: Context) -> Call:
    for call in reversed(seen.history.calls):
        if call.accumulates and not call.nested:
            return call
    return seen.history.calls[-1]


def _group_by_cause(spent: list[HeldGraphs]) -> list[list[HeldGraphs]]:
    """Groups the piles that one change would end. What is only computed from a pile is left out."""
    states = []
    totals: list[list[HeldGraphs]] = []
    collections = []
    for pile in spent:
        if pile.is_collection:
            collections.append([pile])
        elif len(pile.links) <= pile.rounds // 3:
            continue
        elif pile.is_in_loss:
            states.append(pile)
        else:
            _add_to_totals(pile, totals)
    if states:
        return [states, *totals, *collections]
    return totals + collections


def _add_to_totals(pile: HeldGraphs, totals: list[list[HeldGraphs]]) -> None:
    """Running totals that are computed from each other share a group."""
    for group in totals:
        if _feeds(pile, group[0]) and _feeds(group[0], pile):
            group.append(pile)
            return
    totals.append([pile])


def _feeds(source: HeldGraphs, other: HeldGraphs) -> bool:
    line = source.newest.stack
    return any(node.stack == line for node in other.inner_nodes)


def _has_served_a_loss(pile: HeldGraphs) -> bool:
    if pile.is_in_loss or any(root.ran_in for root in pile.graph.root_nodes):
        return True
    return any(node.has(State.FREED) for node in pile.inner_nodes)


def _calls_per_round(pile: HeldGraphs) -> int:
    """How many backward calls the program makes for each tensor that it adds to the pile."""
    made_after = [root.born for root in pile.graph.root_nodes if root.born >= 0]
    calls = max(made_after, default=0) - min(made_after, default=0)
    return max(calls // max(pile.rounds - 1, 1), 1)


def _grew_steadily(pile: HeldGraphs, last_step: int) -> bool:
    steps = sorted(steps_of(pile.inner_nodes))
    gaps = [later - earlier for earlier, later in pairwise(steps)]
    if not gaps or max(gaps) > 2 * min(gaps):
        return False
    return steps[0] - 1 <= max(gaps) and last_step - steps[-1] <= max(gaps)


def _has_been_differentiated(pile: HeldGraphs, seen: Context) -> bool:
    """Whether a call with create_graph=True, which frees nothing, ran or made some of the pile.

    An unrolled inner loop keeps such graphs for its outer loss.
    """
    calls = [call for call in seen.history.calls if call.creates]
    for node in pile.inner_nodes:
        if node.ran_in and node.ran_in.creates:
            return True
        if any(call.has_made(node.sequence) for call in calls):
            return True
    return False


def _is_a_gradient(holder: Holder) -> bool:
    return bool(holder.parts) and holder.parts[-1].container == "tensor"
